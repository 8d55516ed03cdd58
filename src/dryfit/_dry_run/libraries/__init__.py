"""What other libraries need in a dry run: weights that are never fetched, and stand-ins for their CUDA kernels."""
