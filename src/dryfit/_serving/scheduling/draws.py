"""Seeded draws that are spread evenly, so that a few hundred requests stand for a load without much noise."""

import math
import random
from collections.abc import Iterator
from functools import lru_cache
from itertools import repeat

from dryfit._serving.scheduling.load import Lengths, Load


def lengths_of(load: Load, period: int) -> Iterator[Lengths]:
    """Yield lengths without end. Each `period` of them has one from every slice of the load's, sorted by length."""
    if len(load.lengths) == 1:
        yield from repeat(load.lengths[0])
    ordered, seeded = load.lengths_by_size, random.Random(load.seed)
    while True:
        for rank in seeded.sample(range(period), period):
            yield ordered[int((rank + seeded.random()) / period * len(ordered))]


def poisson_seconds(rate: float, period: int, seed: int) -> Iterator[float]:
    """Yield the times of arrivals without end. Each `period` of them has just the rate, as in `vllm bench serve`."""
    seconds = 0.0
    for block in range(2**62):
        for gap in _unit_gaps(period, seed, block):
            seconds += gap / rate
            yield seconds


@lru_cache(maxsize=32)
def _unit_gaps(count: int, seed: int, block: int) -> list[float]:
    gaps = [-math.log1p(-(rank + 0.5) / count) for rank in range(count)]
    random.Random(f"{seed} {block}").shuffle(gaps)
    mean = sum(gaps) / count
    return [gap / mean for gap in gaps]
