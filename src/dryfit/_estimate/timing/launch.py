"""Defines a kernel launch, the unit that the time model predicts."""

import math
from typing import Literal, NamedTuple

Family = Literal["matmul", "convolution", "depthwise", "attention", "streaming", "fused"]


class Launch(NamedTuple):
    """One kernel launch, repeated `copies` times.

    The two times are ideal: at the peak FLOP rate, and at the peak bandwidth. The fitted model corrects them from the
    features.
    """

    family: Family
    compute_seconds: float
    memory_seconds: float
    shape_features: tuple[float, ...]
    card_features: tuple[float, ...]
    copies: float = 1


def scale(size: float, typical: float) -> float:
    """Return a size as a logarithmic feature: 0 at `typical`, and about 1 more for each factor of 8."""
    return math.log(max(size, 1e-12) / typical) / 2
