"""The MODEL argument, resolved without importing torch."""
