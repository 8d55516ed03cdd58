"""The base of every result, and the records that several commands share."""
