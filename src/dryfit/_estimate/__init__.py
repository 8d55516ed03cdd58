"""Estimates a program's memory, by replaying it through the allocator, and its time."""
