"""Loaders for each kind of MODEL, which build it without weights and describe its example inputs."""
