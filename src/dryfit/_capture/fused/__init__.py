"""Stand-ins for the fused kernels that trainers use. Each saves and allocates what the real one does."""
