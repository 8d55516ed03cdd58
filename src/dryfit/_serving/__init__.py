"""What a serving engine does with a model: its cache, its scheduler, and the time of its steps."""
