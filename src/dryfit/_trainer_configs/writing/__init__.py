"""Turns a change of workload into edits of a trainer's own files."""
