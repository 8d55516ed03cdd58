"""Errors, files and the disk cache, which every other package uses."""
