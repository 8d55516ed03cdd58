"""The batches that a trainer makes of uneven samples: the longest, and how often each shape comes up.

The estimator predicts even rows. A step on uneven ones is a mixture of a few such shapes, whose lengths double from
one to the next so that every batch size shares their traces. A batch between two counts as a part of each.
"""

import bisect
import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dryfit._base.errors import WorkloadError
from dryfit._base.rounding import rounded_up
from dryfit._lengths.distribution import Distribution
from dryfit._results.lengths import Lengths
from dryfit._workload.habits.batching import BatchingHabits
from dryfit._workload.habits.group import habit_text
from dryfit._workload.mesh import Mesh
from dryfit._workload.workload import Workload

Floats = NDArray[np.float64]
SAMPLE_OPTIONS = ("data", "mean_seq", "tokenizer")

_DRAWS = 2**18
_LEAST_DRAWN_BATCHES = 256
_MOST_DRAWN_BATCH = 4096  # a larger batch is as good as sure to hold the longest sample, and to have the mean length
_MOST_DRAWN_RANKS, _MOST_DRAWN_MICROBATCHES = 256, 64
_MOST_SHAPES = 6
_LEAST_SHAPE_SHARE = 0.02
_LENGTH_STEP = 64  # of the shapes' lengths, so that they divide among GPUs and suit the kernels' tiles
_GROUPED_BATCHES = 50  # that transformers' LengthGroupedSampler sorts at once


class Shape(NamedTuple):
    """Even rows that take as long as some real batch. Each real row becomes `pieces` of them."""

    seq: int
    pieces: int = 1


class Batches:
    """What one trainer, with or without packing, makes of a distribution under a cap."""

    def __init__(self, distribution: Distribution, cap_tokens: int, habits: BatchingHabits, *, packs: bool) -> None:
        self.distribution, self.cap_tokens, self._habits, self.packs = distribution, cap_tokens, habits, packs
        self._whole, own = np.array(distribution.tokens, float), np.array(distribution.mean_tokens)
        self._wraps = packs and habits.packer == "wrapped"  # then a long sample goes on in the next row
        is_kept = (self._whole <= cap_tokens) | (habits.overlong == "truncate") | self._wraps
        if not is_kept.any():
            raise WorkloadError(f"Every sample is longer than {cap_tokens} tokens, and would be dropped. Raise --seq.")
        limit = math.inf if self._wraps else cap_tokens
        shorter = 2 * own - self._whole  # a pair's other side
        self._tokens = np.minimum(self._whole, limit)[is_kept]
        self._own_tokens = (self._tokens + np.minimum(shorter, limit)[is_kept]) / 2
        self._truncated_share = 1 - self._own_tokens.sum() / own.sum()
        self.kept_share = float(is_kept.mean())
        self._padded: dict[int, Floats] = {}
        self._shares: dict[tuple[int, int, int], Floats] = {}

    @property
    def mean_tokens(self) -> float:
        """The tokens of a sample that are trained on."""
        return float(self._own_tokens.mean())

    @cached_property
    def longest_row_tokens(self) -> int:
        longest = self.distribution.longest_tokens
        if self.packs or self._habits.pad_to == "cap" or longest is None:
            return self.cap_tokens
        return min(rounded_up(longest, math.lcm(self._habits.pad_multiple, _LENGTH_STEP)), self.cap_tokens)

    @cached_property
    def samples_per_row(self) -> float:
        if not self.packs:
            return 1.0
        rows = self._tokens.sum() / self.cap_tokens if self._wraps else _best_fit_rows(self._tokens, self.cap_tokens)
        return float(len(self._tokens) / rows)

    @cached_property
    def shapes(self) -> list[Shape]:
        """The shapes that a step is a mixture of, the shortest first."""
        if self.packs:
            return [self._packed_shape()]
        lengths, shortest = [self.longest_row_tokens], np.quantile(self._padded_tokens(1), _LEAST_SHAPE_SHARE)
        while len(lengths) < _MOST_SHAPES and lengths[-1] > max(shortest, _LENGTH_STEP):
            is_last = len(lengths) == _MOST_SHAPES - 1
            lengths.append(rounded_up(min(lengths[-1] / 2, shortest) if is_last else lengths[-1] / 2, _LENGTH_STEP))
        return [Shape(length) for length in reversed(lengths)]

    def _packed_shape(self) -> Shape:
        """Attention within each sample costs what it does in rows of the length that the usual token's sample has."""
        tokens, pieces = np.minimum(self._tokens, self.cap_tokens), 1
        usual_tokens = (tokens**2).sum() / tokens.sum() if self._habits.varlen_attention else self.cap_tokens
        while self.cap_tokens / (2 * pieces) >= usual_tokens and self.cap_tokens % (2 * pieces * _LENGTH_STEP) == 0:
            pieces *= 2
        return Shape(self.cap_tokens // pieces, pieces)

    def shares(self, batch: int, replicas: int, unsynchronized: int) -> Floats:
        """Return each shape's share of the micro-batches of the slowest rank, for which the others wait.

        They wait after so many `unsynchronized` micro-batches.
        """
        if len(self.shapes) == 1:
            return np.ones(1)
        ranks = 1 if self._habits.group_by_length else min(replicas, _MOST_DRAWN_RANKS)
        key = (batch, ranks, min(unsynchronized, _MOST_DRAWN_MICROBATCHES) if ranks > 1 else 1)
        if key not in self._shares:
            lengths = np.array([shape.seq for shape in self.shapes], float)
            self._shares[key] = _shares_of(_slowest(self._padded_tokens(batch), *key[1:]), lengths)
        return self._shares[key]

    def shares_on(self, mesh: Mesh, batch: int, microbatches: int) -> Floats:
        """Return the shares on a mesh. Ranks that shard gradients meet in every micro-batch, and others once a step."""
        return self.shares(batch, mesh.replicas, 1 if mesh.policy.gradients.is_sharded else microbatches)

    def even(self, workload: Workload, shape: Shape | None = None) -> Workload:
        """Return the workload on even rows of a shape, or of the longest batch."""
        seq, pieces = shape or Shape(self.longest_row_tokens)
        mask = (habit_text("padding_mask", True),) if self._is_masked(workload) else ()
        batch = workload.batch if pieces == 1 else workload.micro_batch * pieces
        return workload.without(SAMPLE_OPTIONS).replace(seq=seq, batch=batch, habit=mask + workload.habit)

    def _is_masked(self, workload: Workload) -> bool:
        habits = self._habits
        if habits.varlen_attention or self._wraps:
            return False
        is_one_row = workload.micro_batch == 1 and workload.objective == "sft" and not self.packs
        return not is_one_row or habits.pad_to == "cap" or habits.pad_multiple > 1

    def _padded_tokens(self, batch: int) -> Floats:
        """Return the length of the rows of many shuffled micro-batches."""
        habits, batch = self._habits, min(batch, _MOST_DRAWN_BATCH)
        if batch not in self._padded:
            group = batch * _GROUPED_BATCHES if habits.group_by_length else batch
            count = rounded_up(max(_DRAWS, _LEAST_DRAWN_BATCHES * batch), group)
            tokens = self._own_tokens if habits.pad_to == "none" else self._tokens
            seeded = np.random.default_rng(0)
            drawn = seeded.permutation(np.resize(seeded.permutation(tokens), count))
            rows = np.sort(drawn.reshape(-1, group)).reshape(-1, batch)
            rounded = np.ceil(rows[:, -1] / habits.pad_multiple) * habits.pad_multiple
            by_padding = {"longest": rounded, "none": rows.mean(axis=1), "cap": np.array([self.cap_tokens], float)}
            self._padded[batch] = np.minimum(by_padding[habits.pad_to], self.cap_tokens)
        return self._padded[batch]

    def summary(self, batch: int) -> Lengths:
        row_tokens = self.cap_tokens if self.packs else self._padded_tokens(batch).mean()
        distribution = self.distribution
        return Lengths(
            samples=distribution.samples,
            samples_measured=len(self._whole) if distribution.is_measured else 0,
            mean_tokens=float(self._whole.mean()),
            median_tokens=round(np.median(self._whole)),
            longest_tokens=distribution.longest_tokens or int(self._whole.max()),
            longest_row_tokens=self.longest_row_tokens,
            samples_per_row=self.samples_per_row,
            padding_share=max(round(1 - self.samples_per_row * self.mean_tokens / row_tokens, 3), 0),
            truncated_share=self._truncated_share,
            overlong_share=float((self._whole > self.cap_tokens).mean()),
        )


def _best_fit_rows(tokens: Floats, cap_tokens: int) -> float:
    """Return the rows that best-fit decreasing fills. The emptiest counts in part, since more samples would fill it."""
    rooms: list[float] = []
    for length in sorted(tokens.tolist(), reverse=True):
        index = bisect.bisect_left(rooms, length)
        bisect.insort(rooms, (rooms.pop(index) if index < len(rooms) else cap_tokens) - length)
    return len(rooms) - (rooms[-1] - float(np.median(rooms))) / cap_tokens


def _slowest(row_tokens: Floats, ranks: int, microbatches: int) -> Floats:
    if ranks == 1:
        return row_tokens
    steps = max(_DRAWS // (ranks * microbatches), 32)
    drawn = np.random.default_rng(0).choice(row_tokens, (steps, ranks, microbatches))
    slowest: Floats = drawn[np.arange(steps), drawn.sum(axis=2).argmax(axis=1)].ravel()
    return slowest


def _shares_of(row_tokens: Floats, lengths: Floats) -> Floats:
    """Share each batch between the two nearest lengths, so that the mean stays. A rare length gives way to the rest."""
    values, counts = np.unique(row_tokens, return_counts=True)
    is_used = np.ones(len(lengths), bool)
    while True:
        shares = np.zeros(len(lengths))
        shares[is_used] = [
            np.interp(values, lengths[is_used], hat) @ counts / counts.sum() for hat in np.eye(is_used.sum())
        ]
        shortest = int(is_used.argmax())
        if shares[shortest] >= _LEAST_SHAPE_SHARE:
            return shares
        is_used[shortest] = False
