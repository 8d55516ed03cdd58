"""Rewrites of a trace: the optimizer, accumulation, quantization, parallelism, another batch."""
