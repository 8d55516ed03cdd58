"""The `bench` command times a model on this machine."""
