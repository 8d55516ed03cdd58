"""One folder for each command: `cli` calls `api`, which returns a `result` that `view` lays out."""
