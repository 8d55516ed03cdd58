"""The statuses that the command exits with."""

INTERRUPTED = 130


FAILED_CHECK = 1
BAD_INPUT = 2
