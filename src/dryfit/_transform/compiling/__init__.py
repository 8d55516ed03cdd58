"""What torch.compile does to memory: which tensors it saves for backward, and which it never makes."""
