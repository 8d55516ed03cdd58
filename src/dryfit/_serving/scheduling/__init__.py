"""Simulates an engine's scheduler under a load of requests."""
