"""Readers and writers of files that other tools, and people, make."""
