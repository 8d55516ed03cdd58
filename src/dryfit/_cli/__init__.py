"""The entry point, which gathers the commands under one name."""
