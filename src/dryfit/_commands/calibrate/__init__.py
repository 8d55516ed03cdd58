"""The `calibrate` command fits the time model to this machine."""
