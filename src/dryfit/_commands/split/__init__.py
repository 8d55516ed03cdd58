"""The `split` command cuts a model into pipeline stages."""
