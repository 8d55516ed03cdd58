"""Writes the files that run a plan: a job for transformers' Trainer, and a SkyPilot task that rents its machines."""
