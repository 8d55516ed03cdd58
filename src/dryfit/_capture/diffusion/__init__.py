"""The sizes, inputs, dtypes and steps of diffusers' models and pipelines."""
