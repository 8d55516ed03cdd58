"""Partitions a sequence of pieces into consecutive runs so as to minimize the largest run's cost.

It is an exact dynamic programme over (run, cut). A run's cost may be any function of its number and its two ends. An
additive lower bound keeps it quick: under a ceiling on the cost, the bound confines each cut to a narrow window.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dryfit._pipeline.pieces import Floats, Indices

_TIE = 1e-12  # costs that differ by less, as a share, are equal but for rounding
_CELLS_AT_ONCE = 2**20


class Limit(NamedTuple):
    """A capacity constraint: a run may hold at most `most` of the running total `total`."""

    total: Floats
    most: float


@dataclass
class PartitionProblem:
    """The costs and constraints of a partition.

    `cost(run, starts, ends)` is infinite where a run is not allowed. Elsewhere it is at least the run's share of
    `floors[run]`, a running total that serves as the lower bound.
    """

    cost: Callable[[int, Indices, Indices], Floats]
    floors: Sequence[Floats]
    traffic: Floats  # by cut
    limits: Sequence[Limit] = ()  # one for each run, or none
    cells_tried: int = 0


class Partition(NamedTuple):
    """The boundaries of the runs, and the cost of the costliest run."""

    bounds: list[int]  # from 0 to the count of pieces
    max_cost: float


def best_partition(problem: PartitionProblem) -> Partition | None:
    """Return the partition whose largest cost is least, or None if no partition is allowed.

    Ties go to the least sum of squared costs, which is the most even, and then to the least traffic.
    """
    least = _least_ceiling(problem)
    if least is None:
        return None
    for ceiling in (least * 1.001, least * 1.02, least * 1.1, least * 1.5, least * 4, math.inf):
        max_cost = _least_max_cost(problem, ceiling)
        if max_cost <= ceiling and max_cost < math.inf:
            return Partition(_most_even(problem, max_cost * (1 + _TIE)), max_cost)
    return None


def _limits(problem: PartitionProblem, run: int, ceiling: float) -> list[Limit]:
    """Return a run's constraints under a ceiling on cost, loosened to allow for rounding."""
    limits = [Limit(problem.floors[run], ceiling), *problem.limits[run : run + 1]]
    return [Limit(total, most + _TIE * total[-1]) for total, most in limits]


def _windows(problem: PartitionProblem, ceiling: float) -> list[range] | None:
    """Return the range of cuts that each boundary can be at, or None if the ceiling cannot be met.

    Filling the runs greedily from either end gives the extremes.
    """
    runs, pieces = len(problem.floors), len(problem.traffic) - 1
    latest, earliest = [0], [pieces]
    for run in range(runs):
        reach = (
            total.searchsorted(total[latest[-1]] + most, "right") for total, most in _limits(problem, run, ceiling)
        )
        latest.append(min(int(min(reach)) - 1, pieces - (runs - 1 - run)))
    if latest[-1] < pieces:
        return None
    for run in reversed(range(runs)):
        reach = (total.searchsorted(total[earliest[-1]] - most) for total, most in _limits(problem, run, ceiling))
        earliest.append(max(int(max(reach)), run))
    windows = [range(first, last + 1) for first, last in zip(reversed(earliest), latest, strict=True)]
    return windows if all(windows) else None


def _least_ceiling(problem: PartitionProblem) -> float | None:
    """Return the lowest ceiling that the lower bounds allow, found by bisection to within 0.01%."""
    low, high = 0.0, max(float(floor[-1]) for floor in problem.floors)
    if _windows(problem, high) is None:
        return None
    while high - low > 1e-4 * high and high > _TIE:
        middle = (low + high) / 2
        low, high = (middle, high) if _windows(problem, middle) is None else (low, middle)
    return high


def _candidates(
    problem: PartitionProblem, run: int, windows: list[range], ceiling: float
) -> Iterator[tuple[Indices, Indices, Floats]]:
    """Yield a run's candidates in batches: the ends, a row of possible starts for each end, and their costs."""
    ends = np.array(windows[run + 1])
    last = np.minimum(ends - 1, windows[run][-1])
    first = np.full_like(ends, windows[run][0])
    for total, most in _limits(problem, run, ceiling):
        first = np.maximum(first, total.searchsorted(total[ends] - most))
    ends, first, last = (values[first <= last] for values in (ends, first, last))
    width = int((last - first).max(initial=0)) + 1
    rows = max(_CELLS_AT_ONCE // width, 1)
    for block in (slice(row, row + rows) for row in range(0, len(ends), rows)):
        starts = np.minimum(first[block, None] + np.arange(width), last[block, None])  # short rows repeat their last
        problem.cells_tried += starts.size
        yield ends[block], starts, problem.cost(run, starts, ends[block, None])


def _unreached(problem: PartitionProblem) -> Floats:
    return np.full(len(problem.traffic), math.inf)


def _least_max_cost(problem: PartitionProblem, ceiling: float) -> float:
    """Return the least possible cost of the costliest run. The result is exact if it is within the ceiling."""
    windows = _windows(problem, ceiling)
    if windows is None:
        return math.inf
    max_cost = np.zeros(len(problem.traffic))
    for run in range(len(problem.floors)):
        before, max_cost = max_cost, _unreached(problem)
        for ends, starts, costs in _candidates(problem, run, windows, ceiling):
            max_cost[ends] = np.maximum(before[starts], costs).min(axis=1)
    return float(max_cost[-1])


def _most_even(problem: PartitionProblem, ceiling: float) -> list[int]:
    """Return the boundaries with the least sum of squared costs, among those with no cost above the ceiling."""
    windows = _windows(problem, ceiling)
    assert windows is not None
    squares = traffic = np.zeros(len(problem.traffic))
    choices = []
    for run in range(len(problem.floors)):
        squares_before, traffic_before = squares, traffic
        squares, traffic, chosen = _unreached(problem), _unreached(problem), np.zeros(len(traffic), int)
        for ends, starts, costs in _candidates(problem, run, windows, ceiling):
            sums = squares_before[starts] + np.where(costs <= ceiling, costs, math.inf) ** 2
            is_even = sums <= sums.min(axis=1, keepdims=True) * (1 + _TIE)
            sent = np.where(is_even, traffic_before[starts] + problem.traffic[starts], math.inf)
            best = np.arange(len(ends)), sent.argmin(axis=1)
            squares[ends], traffic[ends], chosen[ends] = sums[best], sent[best], starts[best]
        choices.append(chosen)
    bounds = [len(problem.traffic) - 1]
    for chosen in reversed(choices):
        bounds.append(int(chosen[bounds[-1]]))
    return bounds[::-1]
