"""Bytes and seconds of a program: the allocator, its replay, and the time model."""
