"""Detects memory that keeps growing from step to step."""

import statistics
from collections.abc import Sequence
from itertools import accumulate, pairwise

_MIN_RISES = 3
MIN_STEPS = _MIN_RISES + 1


def growth_per_step(step_bytes: Sequence[int]) -> int:
    """Return the mean rise over the later steps, or 0 unless they keep rising. A leak may skip some steps.

    The optimizer's state, a cache that fills and then holds, and batches of changing size do not count.
    """
    for levels in (step_bytes[-max(len(step_bytes) // 2, MIN_STEPS) :], step_bytes[1:]):
        if _keeps_rising(levels):
            return round((levels[-1] - levels[0]) / (len(levels) - 1))
    return 0


def _keeps_rising(levels: Sequence[int]) -> bool:
    rises = [step for step, (earlier, later) in enumerate(pairwise(accumulate(levels, max)), 1) if later > earlier]
    if len(rises) < _MIN_RISES:
        return False
    half, longest_pause = len(levels) // 2, max(later - earlier for earlier, later in pairwise(rises))
    has_stopped = len(levels) - 1 - rises[-1] > longest_pause
    return not has_stopped and min(levels[half:]) > statistics.median(levels[:half])
