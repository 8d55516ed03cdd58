"""Images and audio as a transformers model takes them, and their place in its sequence."""
