"""Lets SIGTERM and SIGHUP unwind the stack as Ctrl-C does, so that what a dry run started is cleared away."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def _exit(number: int, _frame: object) -> None:
    raise SystemExit(128 + number)


@contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """Handle those of the signals that the caller does not handle. Only the main thread can."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGHUP) if in_main_thread else ()
    unhandled = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in unhandled:
        signal.signal(number, _exit)
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)
