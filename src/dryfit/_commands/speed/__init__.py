"""The `speed` command predicts a step's time."""
