"""The base classes of results, and the records that several commands share."""
