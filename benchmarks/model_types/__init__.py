"""Tiny real models of every type in transformers, for breadth.py. Nothing here imports dryfit."""
