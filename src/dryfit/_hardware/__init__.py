"""GPUs and their prices, from data files that name their sources."""
