"""Resolves the MODEL argument without importing torch."""
