"""Stand-ins for the kernels that carry a state along the sequence, in state-space and linear-attention models."""
