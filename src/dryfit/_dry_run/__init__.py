"""Runs an unedited script in this process on a GPU that is not there, and records it. It imports torch."""
