"""Runs a task in processes of its own, so that its crash, hang or leftover memory touches nothing else."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import psutil

_DYING_SECONDS = 5  # a GPU's memory is free only once the process is gone


class Fault(NamedTuple):
    """How a task ended early. `rank` is the process that ended first."""

    timed_out: bool
    reason: str
    rank: int = 0


def run_apart(
    tasks: Sequence[Callable[[], object]], limit_seconds: float, start_method: str, *, quiet: bool = True
) -> Fault | None:
    """Run each task in a new process, all at once. When one fails or the time is up, the others are killed."""
    context: Any = multiprocessing.get_context(start_method)
    deadline = time.monotonic() + limit_seconds
    processes = [context.Process(target=_in_child, args=(task, quiet)) for task in tasks]
    try:
        for process in processes:
            process.start()
        while True:
            statuses = [process.exitcode for process in processes]
            for rank, status in enumerate(statuses):
                if status:
                    return Fault(False, _ending_in_words(status), rank)
            if None not in statuses:
                return None
            if (left := deadline - time.monotonic()) <= 0:
                return Fault(True, f"It was stopped after {limit_seconds:.0f} s", statuses.index(None))
            # A grandchild can hold a sentinel open, so the statuses are polled too.
            running = [process for process, status in zip(processes, statuses, strict=True) if status is None]
            wait([process.sentinel for process in running], min(left, 0.5))
    finally:
        for process in processes:
            if process.is_alive():
                _kill_family(process.pid)
                process.join(_DYING_SECONDS)


def _in_child(task: Callable[[], object], quiet: bool) -> None:
    if quiet:
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    task()
    os._exit(0)  # NCCL's and CUDA's destructors can hang


def _kill_family(pid: int) -> None:
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            with suppress(psutil.Error):
                process.kill()


def _ending_in_words(status: int) -> str:
    if status == -signal.SIGKILL:
        return "Its process was killed, as happens when the host runs out of memory"
    if status < 0:
        return f"Its process crashed ({signal.strsignal(-status) or f'signal {-status}'})"
    return f"Its process ended with status {status}"
