"""The `profile` command counts each layer's parameters, FLOPs and bytes."""
