"""The `show` and `compare` commands read the files of every other command."""
