"""Helpers for drawing memory timelines."""

from collections.abc import Sequence
from itertools import groupby, pairwise

import numpy as np

from dryfit._commands.memory.recording_result import Sample
from dryfit._report import units

_DRAWN_POINTS = 1000
_TEXT_CHART_ROWS = 6
_EIGHTHS = " ▁▂▃▄▅▆▇█"


def byte_scale(nbytes: float) -> tuple[int, str]:
    return (2**30, "GiB") if nbytes >= 2**30 else (2**20, "MiB")


def downsampled(heights: Sequence[float]) -> list[int]:
    """Downsample to about a thousand points, and return the index of the highest in each bucket."""
    step = -(-len(heights) // _DRAWN_POINTS) or 1
    groups = (range(first, min(first + step, len(heights))) for first in range(0, len(heights), step))
    return [max(group, key=heights.__getitem__) for group in groups]


def text_chart_of(allocated_bytes: Sequence[int], width: int) -> list[str]:
    """Draw a timeline in block characters, after an axis that ends in "│"."""
    peak = max(allocated_bytes)
    top = units.size(peak)
    columns = max(width - len(top) - 2, 10)
    starts = [column * len(allocated_bytes) // columns for column in range(columns + 1)]
    heights = [
        round(8 * _TEXT_CHART_ROWS * max(allocated_bytes[a : max(b, a + 1)]) / (peak or 1)) for a, b in pairwise(starts)
    ]
    lines = []
    for row in reversed(range(_TEXT_CHART_ROWS)):
        label = {_TEXT_CHART_ROWS - 1: top, 0: "0"}.get(row, "")
        lines.append(f"{label:>{len(top)}} │" + "".join(_EIGHTHS[min(max(h - 8 * row, 0), 8)] for h in heights))
    return lines


def aligned_positions(samples: Sequence[Sample], reference: Sequence[Sample]) -> list[float]:
    """Align samples with a reference timeline, at the same fraction of the same phase of the same step."""

    def phase_of(sample: Sample) -> tuple[int, str]:
        return sample.step, "forward" if sample.phase in ("prefill", "decode") else sample.phase

    def stretches(points: Sequence[Sample]) -> list[tuple[tuple[int, str], list[int]]]:
        return [(key, list(run)) for key, run in groupby(range(len(points)), lambda index: phase_of(points[index]))]

    places: list[float] = []
    unmatched = stretches(reference)
    for key, own in stretches(samples):
        if any(key == other for other, _ in unmatched):
            unmatched = unmatched[[other for other, _ in unmatched].index(key) :]
            theirs = unmatched.pop(0)[1]
            places += np.linspace(theirs[0], theirs[-1], len(own)).tolist()
        else:
            places += [np.nan] * len(own)
    return places
