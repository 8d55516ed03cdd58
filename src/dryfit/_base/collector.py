"""Pauses Python's cycle collector, which would walk a trace's millions of objects and find no cycle."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.Lock()
_open_pauses = 0
_was_enabled = False


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the collector until the last of any overlapping pauses, in any thread, has ended."""
    global _open_pauses, _was_enabled
    with _lock:
        if _open_pauses == 0:
            _was_enabled = gc.isenabled()
        gc.disable()
        _open_pauses += 1
    try:
        yield
    finally:
        with _lock:
            _open_pauses -= 1
            if _open_pauses == 0 and _was_enabled:
                gc.enable()
