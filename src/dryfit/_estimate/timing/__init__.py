"""The time model: kernels, the host that launches them, and collectives. docs/speed.md explains it."""
