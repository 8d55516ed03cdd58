"""DeepSpeed's ZeRO, as read in runtime/zero/ of its release 0.20. benchmarks/deepspeed_zero.py checks it."""
