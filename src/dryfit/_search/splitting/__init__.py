"""Finding the best cut of a model into pipeline stages."""
