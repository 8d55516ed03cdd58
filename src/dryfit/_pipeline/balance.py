"""Chooses the cuts that balance a pipeline's stages.

FLOPs and time are known exactly for every run of pieces. Memory is known exactly only after a replay. So the search
partitions on lower bounds, replays the stages that it chose, and repeats with those exact figures. Once it chooses only
stages that were already replayed, the partition is optimal.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dryfit._estimate.memory import Footprint
from dryfit._pipeline.chain import Chain
from dryfit._pipeline.partition import Limit, PartitionProblem, best_partition
from dryfit._pipeline.pieces import Floats, Indices

BalanceMetric = Literal["flops", "time", "memory"]

_PROOF_EFFORT = 400_000  # in replayed ops, about a second; after that the bounds are raised by the errors seen so far
_CELLS_PER_OP = 25
_ROUND_EFFORT = 500
_GUESSED_ROUNDS = 4


class StagePartition(NamedTuple):
    """The chosen boundaries between chunks, as piece numbers.

    `gap` is the optimality gap: the share by which other cuts might lower the largest cost. It is 0 when these cuts are
    proved best.
    """

    bounds: list[int]
    gap: float = 0.0

    @property
    def chunks(self) -> list[range]:
        return [range(start, end) for start, end in pairwise(self.bounds)]


def footprints(chain: Chain, partition: StagePartition) -> list[Footprint]:
    """Return the peak memory of each stage."""
    stages = chain.schedule.stages
    return [chain.footprint(stage, tuple(partition.chunks[stage::stages])) for stage in range(stages)]


def fitting_partition(chain: Chain, by: BalanceMetric) -> StagePartition | None:
    """Return the best cuts that fit, or None if none do. Cuts that leave no choice are returned untried."""
    if chain.pieces.count == chain.schedule.chunks:
        return StagePartition(list(range(chain.pieces.count + 1)))
    return _CutSearch(chain, by, must_fit=chain.workload.gpu is not None).run()


def least_full_partition(chain: Chain) -> StagePartition:
    """Return the cuts with which the fullest GPU is the least full."""
    partition = _CutSearch(chain, "memory", as_share=True).run()
    assert partition is not None
    return partition


class _CutSearch:
    """The search for the best cuts by one metric.

    With `must_fit`, every stage must fit its GPU. With `as_share`, memory counts as a share of each GPU's capacity.
    """

    def __init__(self, chain: Chain, by: BalanceMetric, *, must_fit: bool = False, as_share: bool = False) -> None:
        self._chain, self._by, self._must_fit = chain, by, must_fit
        chunks = range(chain.schedule.chunks)
        self._divisors = [chain.costs_of(chunk).capacity_bytes if as_share else 1 for chunk in chunks]
        self._replayed: list[dict[range, Footprint]] = [{} for _ in chunks]
        self._peak_errors, self._fit_errors = [0.0] * len(chunks), [0.0] * len(chunks)
        limits = [
            Limit(chain.costs_of(c).peak_bound.additive(c), chain.costs_of(c).capacity_bytes)
            for c in chunks
            if must_fit
        ]
        floors = [self._floor(chunk) for chunk in chunks]
        self._problem = PartitionProblem(self._cost, floors, chain.stage_costs[0].traffic.forward_bytes, limits)

    def run(self) -> StagePartition | None:
        """Alternate partitioning and replaying until the cuts are proved best or the effort is spent."""
        chain, problem = self._chain, self._problem
        effort_before, rounds, guessed_rounds = chain.ops_replayed, 0, 0
        lower_bound, best = 0.0, None
        while guessed_rounds <= _GUESSED_ROUNDS and (found := best_partition(problem)):
            partition, rounds = StagePartition(found.bounds), rounds + 1
            lower_bound = lower_bound if guessed_rounds else found.max_cost
            if self._by != "memory" and not self._must_fit:
                return partition
            fits = not self._must_fit or all(footprint.fits for footprint in footprints(chain, partition))
            if chain.schedule.chunks_per_stage > 1:  # a replay says nothing of one chunk alone
                return partition if fits else None
            is_known = self._remember(partition)
            if fits:
                costs = [float(self._cost(stage, *_ends(chunk))[0]) for stage, chunk in enumerate(partition.chunks)]
                candidate = (max(costs), sum(cost**2 for cost in costs), found.bounds)
                best = candidate if best is None or (is_known and not guessed_rounds) else min(best, candidate)
                if is_known or self._by != "memory":
                    break
            effort = chain.ops_replayed - effort_before + problem.cells_tried / _CELLS_PER_OP + rounds * _ROUND_EFFORT
            if effort > _PROOF_EFFORT:
                # Each further round costs as much as the first did, so a very large model gets fewer.
                guessed_rounds += max(1, min(int(effort / rounds / _PROOF_EFFORT * 4), _GUESSED_ROUNDS))
                self._learn_errors(partition.chunks)
        return best and StagePartition(best[2], max(1 - lower_bound / best[0], 0.0) if best[0] else 0.0)

    def _remember(self, partition: StagePartition) -> bool:
        """Store each stage's replay, and return whether all of them were stored already."""
        is_known = all(chunk in known for chunk, known in zip(partition.chunks, self._replayed, strict=True))
        for stage, footprint in enumerate(footprints(self._chain, partition)):
            self._replayed[stage][partition.chunks[stage]] = footprint
        return is_known

    def _learn_errors(self, chunks: Sequence[range]) -> None:
        """Record how far each stage's bound fell short of its replay. Later rounds raise the bounds by that much."""
        for stage, chunk in enumerate(chunks):
            footprint = self._replayed[stage][chunk]
            floor = float(self._chain.costs_of(stage).peak_bound.between(stage, *_ends(chunk))[0])
            self._peak_errors[stage] = max(footprint.peak_allocated_bytes - floor, 0)
            if not footprint.fits:
                self._fit_errors[stage] = max(self._fit_errors[stage], footprint.peak_reserved_bytes - floor)

    def _floor(self, chunk: int) -> Floats:
        """Return the running total that bounds a chunk's cost from below."""
        costs = self._chain.costs_of(chunk)
        if self._by == "flops":
            return self._chain.flops[0] + self._chain.flops[1]
        if self._by == "time":
            return costs.times.forward + costs.times.later
        return costs.peak_bound.additive(chunk) / self._divisors[chunk]

    def _cost(self, chunk: int, starts: Indices, ends: Indices) -> Floats:
        """Return the cost of each run of pieces as this chunk. It is infinite if the run must fit and does not."""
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
        """Return each run's peak and whether it fits, from its replay if there was one and otherwise from its bound."""
        costs = self._chain.costs_of(chunk)
        floor = costs.peak_bound.between(chunk, starts, ends)
        peak, fits = floor + self._peak_errors[chunk], floor + self._fit_errors[chunk] <= costs.capacity_bytes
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
