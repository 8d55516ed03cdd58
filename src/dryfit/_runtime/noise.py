"""Statistics of a series of timings: the median, its confidence interval, and signs of noise."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MIN_TIMINGS = 3
_MIN_TO_BE_STABLE = 8
_STABLE_SHARE = 0.02
_NOISY_SHARE = 0.1
_DRIFT_SHARE = 0.05


class Quartiles(NamedTuple):
    low: float
    median: float
    high: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Quartiles":
        return cls(*np.percentile(seconds, (25, 50, 75)).tolist())


def median_interval(seconds: Sequence[float]) -> tuple[float, float]:
    """Return a distribution-free 95% confidence interval of the median.

    The count of timings below the true median is binomial, with a standard deviation of sqrt(n) / 2.
    """
    ordered, count = sorted(seconds), len(seconds)
    outside = max(math.floor((count - 1.96 * math.sqrt(count) - 1) / 2), 0)
    return ordered[outside], ordered[-1 - outside]


def is_stable(seconds: Sequence[float]) -> bool:
    if len(seconds) < _MIN_TO_BE_STABLE:
        return False
    low, high = median_interval(seconds)
    return high - low <= _STABLE_SHARE * (high + low)


def noise_in(seconds: Sequence[float]) -> str | None:
    """Describe what is wrong with these timings, as a phrase that follows the row's name, or return None."""
    if len(seconds) < 2 * MIN_TIMINGS:
        return f"has only {len(seconds)} timings; a larger --time-budget gives more"
    whole, half = Quartiles.of(seconds), len(seconds) // 2
    early, late = Quartiles.of(seconds[:half]), Quartiles.of(seconds[half:])
    are_apart = early.high < late.low or late.high < early.low
    if are_apart and abs(drift := late.median / early.median - 1) > _DRIFT_SHARE:
        return f"got {abs(drift):.0%} {'slower' if drift > 0 else 'faster'} as it ran, as heat or other work can cause"
    if (spread := (whole.high - whole.low) / whole.median) > _NOISY_SHARE:
        return f"is noisy: its middle half spans {spread:.0%} of the median. Close other programs"
    return None
