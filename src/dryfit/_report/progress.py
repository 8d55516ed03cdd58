"""A progress bar on standard error, when that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from dryfit._base.printable import printable

if TYPE_CHECKING:
    from rich.progress import Progress

Advance = Callable[[float], None]
_DISPLAY: ContextVar["Progress | None"] = ContextVar("display", default=None)


@contextmanager
def progress(label: str, total: float | None = None) -> Iterator[Advance]:
    """Show a bar, and yield the function that advances it from any thread.

    With no total the bar only pulses. A bar that is opened inside another takes its place until it ends.
    """
    if not sys.stderr.isatty() and _DISPLAY.get() is None:
        yield lambda _: None
        return
    from rich.markup import escape

    with _display() as display:
        outer = display.task_ids[-1:]
        task = display.add_task(escape(printable(label)), total=total)
        for hidden in outer:
            display.update(hidden, visible=False)
        try:
            yield lambda amount: display.advance(task, amount)
        finally:
            display.remove_task(task)
            for hidden in outer:
                display.update(hidden, visible=True)


@contextmanager
def _display() -> Iterator["Progress"]:
    if (display := _DISPLAY.get()) is not None:
        yield display
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

    columns = ("{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        token = _DISPLAY.set(display)
        try:
            yield display
        finally:
            _DISPLAY.reset(token)
