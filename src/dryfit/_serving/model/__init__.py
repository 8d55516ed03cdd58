"""Reads a trace as the layers that a serving engine runs."""
