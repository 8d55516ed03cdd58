"""Divides a trace into pieces at its candidate cuts, and finds the piece of each op and weight."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from dryfit._ir.trace import BACKWARD_PHASES, ENTER, EXIT, GRADIENT_READY, NO_CALL, NO_NODE, Op, Trace
from dryfit._pipeline.cuts import FIRST_PASS

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

_GRADIENT_SUMMING_OPS = ("aten.add", "aten.add_", "aten._to_copy", "aten.clone", "aten.copy_")


def running_total(values: Iterable[float]) -> Floats:
    """Return prefix sums that start at 0, so that pieces `start` to `end` sum to `total[end] - total[start]`."""
    return np.concatenate(([0.0], np.cumsum(np.fromiter(values, float))))


class Pieces:
    """A trace divided into consecutive pieces.

    Piece p starts at the module `cuts[p - 1]`. Cuts are therefore numbered from 1, and a run of pieces is named by the
    cuts at its two ends.
    """

    def __init__(self, trace: Trace, cuts: Sequence[int]) -> None:
        self.trace = trace
        self.cuts = list(cuts)
        self.count = len(cuts) + 1
        self.of_node: dict[int, int] = {}
        self.of_module: defaultdict[int, list[int]] = defaultdict(list)  # where each of its calls begins and ends
        self._starts = {module: piece for piece, module in enumerate(cuts, start=1)}
        piece = 0
        for op in trace.ops:
            if op.phase not in FIRST_PASS:
                break
            if op.kernel is ENTER or op.kernel is EXIT:
                module = trace.calls[op.call].module
                piece = self._starts.get(module, piece) if op.kernel is ENTER else piece
                self.of_module[module].append(piece)
            elif op.node != NO_NODE:
                self.of_node.setdefault(op.node, piece)
        self.of_op = self.assign(trace.ops)

    def assign(self, ops: Sequence[Op]) -> list[int]:
        """Return the piece of each op. The ops may be the trace's own or a rewrite of them."""
        calls, starts, of_node = self.trace.calls, self._starts, self.of_node
        entered = {module: visits[0] for module, visits in self.of_module.items() if len(visits) == 2}
        within = {module: piece for module, piece in entered.items() if self.of_module[module][1] == piece}
        pieces, piece = [], 0
        for op in ops:
            if op.phase in BACKWARD_PHASES:  # autograd runs the pieces in reverse
                found = of_node.get(op.node) if op.phase == "backward" else None
                if found is None and op.call != NO_CALL:
                    found = within.get(calls[op.call].module)
                piece = piece if found is None else min(piece, found)
            elif op.kernel is ENTER:
                piece = (starts if op.phase in FIRST_PASS else entered).get(calls[op.call].module, piece)
            pieces.append(piece)
        return pieces

    @cached_property
    def of_storage(self) -> dict[int, int]:
        """Return the piece that allocates each storage."""
        return {s: piece for op, piece in zip(self.trace.ops, self.of_op, strict=True) for s in op.allocates}

    @cached_property
    def piece_of_module(self) -> list[int]:
        """Return the piece in which each module first runs. One that never runs joins the module listed before it."""
        modules = self.trace.modules
        first: list[int | None] = [
            visits[0] if (visits := self.of_module.get(m)) else None for m in range(len(modules))
        ]
        for index in range(len(modules) - 1, 0, -1):
            if first[index] is not None and modules[index].parent not in self.of_module:
                first[modules[index].parent] = first[index]
        homes = [0]
        for piece in first[1:]:
            homes.append(homes[-1] if piece is None else piece)
        return homes

    @cached_property
    def holders(self) -> dict[int, tuple[int, ...]]:
        """Return the pieces that need each weight, buffer and input. A tied weight has several."""
        trace = self.trace
        readers: dict[int, set[int]] = {storage: set() for storage in trace.resident}
        for op, piece in zip(trace.ops, self.of_op, strict=True):
            if op.phase in FIRST_PASS and op.kernel.trait != "marker":
                for storage in op.reads:
                    if storage in readers:
                        readers[storage].add(piece)
        for module, home in zip(trace.modules, self.piece_of_module, strict=True):
            for number in module.parameters:
                storage = trace.parameters[number].storage
                readers[storage] = readers.get(storage) or {home}
        return {
            storage: tuple(sorted(pieces)) if pieces and trace.storages[storage].role != "input" else (0,)
            for storage, pieces in readers.items()
        }

    @cached_property
    def shared_gradients(self) -> dict[int, int]:
        """Map each storage that holds part or all of a tied weight's gradient to that weight."""
        weights: dict[int, int] = {}
        for op in reversed(self.trace.ops):
            if op.phase not in BACKWARD_PHASES:
                break
            if op.kernel is GRADIENT_READY and len(self.holders.get(op.reads[0], ())) > 1:
                weights[op.writes[0]] = op.reads[0]
            elif op.writes and op.writes[0] in weights and op.kernel.name in _GRADIENT_SUMMING_OPS:
                weights.update(dict.fromkeys(op.reads, weights[op.writes[0]]))
        return weights


class SharedRangeSum:
    """Sums an amount over runs of pieces, counting once an item that several pieces of the run share.

    Each of `amounts` is an item: the pieces that hold it, and its size.
    """

    def __init__(self, count: int, amounts: Iterable[tuple[tuple[int, ...], float]]) -> None:
        by_holders: Counter[tuple[int, ...]] = Counter()
        for holders, amount in amounts:
            by_holders[holders] += amount  # type: ignore[assignment]
        self.unshared = running_total(by_holders[piece,] for piece in range(count))
        self._shared = [
            (np.searchsorted(holders, np.arange(count + 1)), amount)
            for holders, amount in by_holders.items()
            if len(holders) > 1
        ]

    def between(self, starts: Indices, ends: Indices) -> Floats:
        total = self.unshared[ends] - self.unshared[starts]
        for holders_before, amount in self._shared:
            total = total + np.where(holders_before[ends] > holders_before[starts], amount, 0.0)
        return total
