"""The time model: kernels, the host that launches them, and collectives. docs/predictions.md explains it."""
