"""The options that describe a run, and the mesh of GPUs that it is spread over."""
