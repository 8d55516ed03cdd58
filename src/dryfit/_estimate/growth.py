"""Whether memory keeps growing from step to step."""

import statistics
from collections.abc import Sequence
from itertools import accumulate, pairwise

_LEAST_RISES = 3
LEAST_STEPS = _LEAST_RISES + 1


def growth_per_step(step_end_bytes: Sequence[int]) -> int:
    """The mean rise over the later steps, or 0 unless they keep rising.

    The optimizer's state, a cache that fills and then holds, and batches of changing size do not count.
    """
    ends = step_end_bytes[-max(len(step_end_bytes) // 2, LEAST_STEPS) :]
    rises = sum(later > earlier for earlier, later in pairwise(accumulate(ends, max)))
    half = len(ends) // 2
    is_climbing = rises >= _LEAST_RISES and min(ends[half:]) > statistics.median(ends[:half]) and ends[-1] > ends[half]
    return round((ends[-1] - ends[0]) / (len(ends) - 1)) if is_climbing else 0
