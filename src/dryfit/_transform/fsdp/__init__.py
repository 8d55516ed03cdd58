"""FSDP as torch runs it for accelerate and torchtitan: the shards, their gathers and reductions, and the loop."""
