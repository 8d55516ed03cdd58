"""How each engine divides a GPU between the weights, its own needs and the cache."""
