"""The `serve` command finds the cheapest deployments of a serving engine."""
