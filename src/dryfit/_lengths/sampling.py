"""Draws from a stream of samples, so that a large data set is tokenized only in part."""

import heapq
import random
from collections.abc import Iterable
from typing import NamedTuple

from dryfit._lengths.forms import Sample

DRAWN_SAMPLES = 4000
LARGEST_SAMPLES = 500


class Draw(NamedTuple):
    """`drawn` stands for the whole stream. `largest` has the largest samples, which decide the longest batch."""

    drawn: list[Sample]
    largest: list[Sample]
    seen: int


def draw_from(samples: Iterable[Sample]) -> Draw:
    """Keep a uniform draw and the largest, in one pass. It is seeded, so a result repeats."""
    drawn, largest, seeded, seen = list[Sample](), list[tuple[int, int, Sample]](), random.Random(0), 0
    for seen, sample in enumerate(samples, 1):
        if seen <= DRAWN_SAMPLES:
            drawn.append(sample)
        elif (slot := seeded.randrange(seen)) < DRAWN_SAMPLES:
            drawn[slot] = sample
        (heapq.heappush if seen <= LARGEST_SAMPLES else heapq.heappushpop)(largest, (sample.size, seen, sample))
    return Draw(drawn, [] if seen <= DRAWN_SAMPLES else [sample for *_, sample in largest], seen)
