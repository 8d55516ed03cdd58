"""The `trace` command saves a trace."""
