"""The refusal of a model whose trace does not show with certainty what an engine would run."""


class Unreadable(Exception):
    """Its message completes the sentence "MODEL cannot be served: ...". It never leaves this package."""
