"""One reader for each kind of file, and the keys that several kinds share."""
