"""Each kind of MODEL: how it is built without weights, and what example inputs it takes."""
