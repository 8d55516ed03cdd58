"""One launch on the GPU, described physically."""

import math
from typing import Literal, NamedTuple

Family = Literal["matmul", "convolution", "depthwise", "attention", "streaming", "fused"]


class Launch(NamedTuple):
    """The two times are ideal: at the peak rate, and at the peak bandwidth. The features say how far off that is."""

    family: Family
    compute_seconds: float
    memory_seconds: float
    shape_features: tuple[float, ...]
    card_features: tuple[float, ...]
    copies: float = 1


def scale(size: float, typical: float) -> float:
    """A size as a feature: 0 at `typical`, and about 1 for each factor of 8."""
    return math.log(max(size, 1e-12) / typical) / 2
