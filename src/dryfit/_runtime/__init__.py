"""Runs models for real, for the commands that measure: devices, passes, timing and pipelines."""
