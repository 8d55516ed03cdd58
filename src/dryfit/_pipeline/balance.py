"""Chooses the cuts.

FLOPs and time are known exactly for every run of pieces. Memory is known exactly only by a replay, so the search runs
on lower bounds, replays the stages that it chose, and runs again with what it has learned. Once it chooses only stages
that were replayed, nothing can be better.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dryfit._estimate.memory import Footprint
from dryfit._pipeline.chain import Chain
from dryfit._pipeline.partition import Limit, Problem, best_partition
from dryfit._pipeline.pieces import Floats, Indices

Measure = Literal["flops", "time", "memory"]

_PROOF_EFFORT = 400_000  # in replayed ops, about a second; after that the bounds are raised by the errors seen so far
_CELLS_PER_OP = 25
_ROUND_EFFORT = 500
_GUESSED_ROUNDS = 4


class Division(NamedTuple):
    """`gap` is how much lighter, as a share, the heaviest part of some other cut might be. It is 0 when proved."""

    bounds: list[int]
    gap: float = 0.0

    @property
    def chunks(self) -> list[range]:
        return [range(start, end) for start, end in pairwise(self.bounds)]


def footprints(chain: Chain, division: Division) -> list[Footprint]:
    stages = chain.order.stages
    return [chain.footprint(stage, tuple(division.chunks[stage::stages])) for stage in range(stages)]


def fitting_division(chain: Chain, by: Measure) -> Division | None:
    """Return the best cuts that fit, or None if none do. Cuts that leave no choice are returned untried."""
    if chain.pieces.count == chain.order.chunks:
        return Division(list(range(chain.pieces.count + 1)))
    return _Search(chain, by, must_fit=chain.workload.gpu is not None).run()


def least_full_division(chain: Chain) -> Division:
    """Return the cuts with which the fullest GPU is the least full."""
    division = _Search(chain, "memory", as_share=True).run()
    assert division is not None
    return division


class _Search:
    def __init__(self, chain: Chain, by: Measure, *, must_fit: bool = False, as_share: bool = False) -> None:
        self._chain, self._by, self._must_fit = chain, by, must_fit
        chunks = range(chain.order.chunks)
        self._divisors = [chain.card(chunk).capacity_bytes if as_share else 1 for chunk in chunks]
        self._replayed: list[dict[range, Footprint]] = [{} for _ in chunks]
        self._peak_errors, self._fit_errors = [0.0] * len(chunks), [0.0] * len(chunks)
        limits = [Limit(chain.card(c).peak_floor.additive(c), chain.card(c).capacity_bytes) for c in chunks if must_fit]
        floors = [self._floor(chunk) for chunk in chunks]
        self._problem = Problem(self._cost, floors, chain.cards[0].traffic.forward_bytes, limits)

    def run(self) -> Division | None:
        chain, problem = self._chain, self._problem
        effort_before, rounds, guessed_rounds = chain.ops_replayed, 0, 0
        lower_bound, best = 0.0, None
        while guessed_rounds <= _GUESSED_ROUNDS and (found := best_partition(problem)):
            division, rounds = Division(found.bounds), rounds + 1
            lower_bound = lower_bound if guessed_rounds else found.heaviest
            if self._by != "memory" and not self._must_fit:
                return division
            fits = not self._must_fit or all(footprint.fits for footprint in footprints(chain, division))
            if chain.order.chunks_per_stage > 1:  # a replay says nothing of one chunk alone
                return division if fits else None
            is_known = self._remember(division)
            if fits:
                costs = [float(self._cost(stage, *_ends(chunk))[0]) for stage, chunk in enumerate(division.chunks)]
                candidate = (max(costs), sum(cost**2 for cost in costs), found.bounds)
                best = candidate if best is None or (is_known and not guessed_rounds) else min(best, candidate)
                if is_known or self._by != "memory":
                    break
            effort = chain.ops_replayed - effort_before + problem.cells_tried / _CELLS_PER_OP + rounds * _ROUND_EFFORT
            if effort > _PROOF_EFFORT:
                # Each further round costs as much as the first did, so a very large model gets fewer.
                guessed_rounds += max(1, min(int(effort / rounds / _PROOF_EFFORT * 4), _GUESSED_ROUNDS))
                self._learn_errors(division.chunks)
        return best and Division(best[2], max(1 - lower_bound / best[0], 0.0) if best[0] else 0.0)

    def _remember(self, division: Division) -> bool:
        """Keeps each stage's replay, and says whether all of them were known already."""
        is_known = all(chunk in known for chunk, known in zip(division.chunks, self._replayed, strict=True))
        for stage, footprint in enumerate(footprints(self._chain, division)):
            self._replayed[stage][division.chunks[stage]] = footprint
        return is_known

    def _learn_errors(self, chunks: Sequence[range]) -> None:
        for stage, chunk in enumerate(chunks):
            footprint = self._replayed[stage][chunk]
            floor = float(self._chain.card(stage).peak_floor.between(stage, *_ends(chunk))[0])
            self._peak_errors[stage] = max(footprint.peak_allocated_bytes - floor, 0)
            if not footprint.fits:
                self._fit_errors[stage] = max(self._fit_errors[stage], footprint.peak_reserved_bytes - floor)

    def _floor(self, chunk: int) -> Floats:
        card = self._chain.card(chunk)
        if self._by == "flops":
            return self._chain.flops[0] + self._chain.flops[1]
        if self._by == "time":
            return card.times.forward + card.times.later
        return card.peak_floor.additive(chunk) / self._divisors[chunk]

    def _cost(self, chunk: int, starts: Indices, ends: Indices) -> Floats:
        if self._by == "flops":
            cost = self._problem.floors[chunk][ends] - self._problem.floors[chunk][starts]
        elif self._by == "time":
            cost = np.add(*self._chain.seconds(chunk, starts, ends))
        if self._by != "memory" and not self._must_fit:
            return cost
        peak, fits = self._memory(chunk, starts, ends)
        if self._by == "memory":
            cost = peak / self._divisors[chunk]
        return np.where(fits, cost, math.inf) if self._must_fit else cost

    def _memory(self, chunk: int, starts: Indices, ends: Indices) -> tuple[Floats, NDArray[np.bool_]]:
        """Each run's peak and whether it fits: from its replay if there was one, and else from its floor."""
        card = self._chain.card(chunk)
        floor = card.peak_floor.between(chunk, starts, ends)
        peak, fits = floor + self._peak_errors[chunk], floor + self._fit_errors[chunk] <= card.capacity_bytes
        if not (replayed := self._replayed[chunk]):
            return peak, fits
        base = self._chain.pieces.count + 1  # makes one sortable number of a run's two ends
        rows = sorted((run.start * base + run.stop, f.peak_allocated_bytes, f.fits) for run, f in replayed.items())
        keys, peaks, verdicts = map(np.array, zip(*rows, strict=True))
        wanted = starts * base + ends
        row = keys.searchsorted(wanted).clip(max=len(keys) - 1)
        is_replayed = keys[row] == wanted
        return np.where(is_replayed, peaks[row], peak), np.where(is_replayed, verdicts[row], fits)


def _ends(chunk: range) -> tuple[Indices, Indices]:
    return np.array([chunk.start]), np.array([chunk.stop])
