"""Searches over workloads. They are handed a function that traces one."""
