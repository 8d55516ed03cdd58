"""Prices an engine's steps with the kernel time model."""
