"""Records the script's other threads too, such as one that moves batches to the GPU ahead of time."""

import contextvars
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from threading import Thread
from typing import Any


def record_threads(recording: Callable[[], AbstractContextManager[Any]]) -> None:
    """Run each thread that this process starts from now on inside `recording()`, since torch's modes are per thread."""
    start, process, context = Thread.start, os.getpid(), contextvars.copy_context()

    def start_recorded(thread: Thread) -> None:
        run = thread.run

        def run_recorded() -> None:
            with recording():
                run()

        if os.getpid() == process:
            vars(thread)["run"] = lambda: context.copy().run(run_recorded)
        start(thread)

    Thread.start = start_recorded  # type: ignore[method-assign, assignment]
