"""The file functions as they were before the layer replaced them."""

import io
import os
from types import SimpleNamespace

real = SimpleNamespace(**vars(os), open_file=io.open, open_code=io.open_code, FileIO=io.FileIO)


def failure(number: int) -> OSError:
    """Return the error that the system would raise."""
    return OSError(number, os.strerror(number))


def status_of(path: str) -> os.stat_result | None:
    """Return what is really at the path, without following a link, or None if nothing is."""
    try:
        status: os.stat_result = real.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status


def make_empty_file(path: str) -> None:
    real.close(real.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
