"""The `models` and `hardware` commands list what is built in."""
