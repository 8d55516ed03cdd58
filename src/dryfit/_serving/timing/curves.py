"""Times as functions of a step's tokens: tabulated at a few sizes, and straight between them."""

from bisect import bisect_left
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Seconds = NDArray[np.float64]  # one for each of SIZES
Time = TypeVar("Time", float, Seconds)

SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16_384)
TOKENS = np.array(SIZES, dtype=np.float64)
TOKENS.flags.writeable = False
_BLEND = 2.5  # as in the kernel model


class Curve:
    """A time that never falls as tokens are added. Past the last size it is proportional to them."""

    def __init__(self, seconds: Seconds) -> None:
        rising = np.maximum.accumulate(seconds)
        slopes = np.diff(rising) / np.diff(TOKENS)
        self._slopes: list[float] = [0.0, *slopes.tolist(), float(rising[-1]) / SIZES[-1]]
        self._starts: list[float] = [float(rising[0]), *(rising[:-1] - slopes * TOKENS[:-1]).tolist(), 0.0]

    def __call__(self, tokens: float) -> float:
        piece = bisect_left(SIZES, tokens)
        return self._starts[piece] + self._slopes[piece] * tokens


def blended(memory_seconds: Time, compute_seconds: Time) -> Time:
    """Return the time of a kernel whose reads overlap its arithmetic, the longer nearly hiding the shorter."""
    seconds: Time = (memory_seconds**_BLEND + compute_seconds**_BLEND) ** (1 / _BLEND)
    return seconds


def compute_share(memory_seconds: Seconds, compute_seconds: Seconds) -> Seconds:
    """Return how much of such a kernel's time is due to its arithmetic."""
    return (compute_seconds / blended(memory_seconds, compute_seconds)) ** _BLEND
