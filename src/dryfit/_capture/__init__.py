"""Builds a model without weights and records a run that behaves as it would on CUDA."""
