"""Counts the work that a search has done. It reads no clock, so a search gives the same answer on any machine."""

from collections.abc import Callable, Hashable
from typing import Literal

Task = Literal[
    "trace", "rewrite", "outline", "time_kernels", "unfold", "loop", "schedule", "replay", "pipeline", "stage"
]

# Seconds on a slow core: a fixed part, and a part for each op. Only their ratios and the budget's size matter.
_SECONDS: dict[Task, tuple[float, float]] = {
    "trace": (0.06, 70e-6),
    "rewrite": (0.002, 12e-6),
    "outline": (0.0005, 20e-6),
    "time_kernels": (0.002, 30e-6),
    "unfold": (0.002, 2.5e-6),
    "loop": (0.002, 4e-6),
    "schedule": (0.008, 4e-6),
    "replay": (0.002, 2e-6),
    "pipeline": (0.03, 18e-6),
    "stage": (0.0, 5e-6),
}


def seconds_for(task: Task, ops: int) -> float:
    fixed_seconds, seconds_per_op = _SECONDS[task]
    return fixed_seconds + seconds_per_op * ops


class Effort:
    """The work so far, in the seconds that a slow core would take. `on_spend` is told of each addition."""

    def __init__(self, on_spend: Callable[[float], None] = lambda _: None) -> None:
        self.seconds, self._on_spend = 0.0, on_spend
        self._done: set[tuple[Task, Hashable]] = set()

    def spend(self, task: Task, ops: int, *, once_for: Hashable) -> None:
        """Add a task on so many ops, unless it was done for the same thing before."""
        if (task, once_for) not in self._done:
            self._done.add((task, once_for))
            seconds = seconds_for(task, ops)
            self.seconds += seconds
            self._on_spend(seconds)
