"""A pass reduced to counts: how often each kernel runs, how large the weights are, and how high memory climbs.

The trace may be shallow, with one block that stands for many. Two censuses at different batches give one at any batch,
because sizes are affine in it. Peaks are not, so each is found again from the sizes.
"""

import operator
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dryfit._ir.flops import factor_positions, matrix_flops
from dryfit._ir.module_tree import ROOT, units_of_modules
from dryfit._ir.trace import BACKWARD_PHASES, ENTER, GRADIENT_READY, Kernel, TensorSpec, Trace


class Unit(NamedTuple):
    """The weights of a block, or of all outside the blocks. `copies` is how many blocks it stands for."""

    stored_bytes: int
    trained_bytes: int
    trained_elements: int
    tensors: int
    copies: int


class Peaks(NamedTuple):
    """Bytes beyond the weights."""

    kept: float  # from forward until backward, or the cache of a generation
    without_gradients: float
    with_gradients: float
    between_blocks: float
    returned: float


@dataclass(frozen=True)
class Census:
    kernels: list[Kernel]
    runs: NDArray[np.float64]  # for each kernel: in forward, and in backward
    units: list[Unit]  # the root's first
    ops: int
    _sizes: NDArray[np.float64]  # for each storage, and a last entry of 0
    _copies: NDArray[np.float64]
    _roles: NDArray[np.str_]
    _lives: NDArray[np.intp]  # the ops at which each storage is born and dies
    _is_typical: NDArray[np.bool_]  # for each op; inside a block that stands for many, the sums mean nothing
    _block_input: int
    _played: list[tuple[Kernel, bool, float]]  # each op's kernel, whether in backward, and how often it runs

    @cached_property
    def peaks(self) -> Peaks:
        def highest(sizes: NDArray[np.float64]) -> float:
            length = len(self._is_typical) + 2
            changes = np.bincount(self._lives[0], sizes, length) - np.bincount(self._lives[1] + 1, sizes, length)
            return float(changes.cumsum()[:-2][self._is_typical].max(initial=0))

        sizes = self._sizes * self._copies * (self._roles != "weight")
        is_left = self._lives[1] >= len(self._is_typical) - 1
        lasting = (self._roles == "activation") | ((self._roles == "cache") & is_left)
        without = highest(sizes * (self._roles != "gradient"))
        kept, returned = min(highest(sizes * lasting), without), sizes @ (is_left & (self._roles == "temporary"))
        return Peaks(kept, without, highest(sizes), float(self._sizes[self._block_input]), float(returned))

    @cached_property
    def product_flops(self) -> NDArray[np.float64]:
        flops = [(matrix_flops(kernel) or 0) if factor_positions(kernel) else 0 for kernel in self.kernels]
        return np.asarray(np.array(flops, float) @ self.runs)

    @cached_property
    def all_reduces(self) -> NDArray[np.float64]:
        found = zip(self.kernels, self.runs, strict=True)
        return np.array([(k.arguments["bytes"], *runs) for k, runs in found if k.name == "dryfit.all_reduce"], float)

    def lined_up_with(self, other: "Census") -> "tuple[Census, Census] | None":
        """Both, with kernels that correspond; None if they did not run the same ops.

        Kernels that are equal at one batch may differ at another, so they are paired op by op.
        """
        names = ([kernel.name for kernel, _, _ in census._played] for census in (self, other))
        if not np.array_equal(self._lives, other._lives) or next(names) != next(names):
            return None
        pairs = (
            ((a, b), phase, count) for (a, phase, count), (b, _, _) in zip(self._played, other._played, strict=True)
        )
        kernels, runs = _tally(pairs)
        first, second = map(list, zip(*kernels, strict=True))
        return replace(self, kernels=first, runs=runs), replace(other, kernels=second, runs=runs)

    def sizes_toward(self, other: "Census", share: float) -> "Census":
        """With the sizes that lie `share` of the way from this to `other`, or beyond. The kernels stay."""
        return replace(self, _sizes=np.maximum(self._sizes + share * (other._sizes - self._sizes), 0))


def _tally(played: Iterable[tuple[Any, bool, float]]) -> tuple[list[Any], NDArray[np.float64]]:
    runs: defaultdict[Any, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for kernel, is_backward, count in played:
        runs[kernel][is_backward] += count
    return list(runs), np.array(list(runs.values()))


def kernel_toward(kernel: Kernel, other: Kernel, share: float) -> Kernel:
    def between(a: Any, b: Any) -> Any:
        if a == b:
            return a
        if isinstance(a, TensorSpec) and (len(a.shape) != len(b.shape) or any(map(operator.gt, a.shape, b.shape))):
            # Tensor parallelism sliced another axis at the other batch, which leaves only the count of elements.
            rows = a.shape[:1] and (max(between(a.numel, b.numel) * a.shape[0] // max(a.numel, 1), 1),)
            return a._replace(shape=rows + a.shape[1:])
        if isinstance(a, TensorSpec):
            return TensorSpec(between(a.shape, b.shape), between(a.strides, b.strides), a.dtype, a.requires_grad)
        if isinstance(a, tuple | list) and len(a) == len(b):
            return tuple(map(between, a, b))
        return max(round(a + share * (b - a)), 1) if type(a) is type(b) is int else a

    if kernel.trait in ("marker", "view"):
        return kernel
    arguments = {name: between(value, other.arguments.get(name)) for name, value in kernel.arguments.items()}
    inputs, outputs = between(kernel.inputs, other.inputs), between(kernel.outputs, other.outputs)
    return Kernel(kernel.name, inputs, kernel.input_names, outputs, arguments, kernel.trait)


def census_of(trace: Trace, timed: Trace) -> Census:
    """`timed` is the same pass as it runs, which under --compile is fused."""
    stands_for, copies = trace.facts.get("stands_for", {}), [1]
    for module in trace.modules[1:]:
        copies.append(copies[module.parent] * stands_for.get(module.name, 1))
    of_call = [copies[call.module] for call in trace.calls] + [1]  # the last is for work outside the model

    played = [(op.kernel, op.phase in BACKWARD_PHASES, of_call[op.call] * trace.repeats(op.phase)) for op in timed.ops]
    count = len(trace.storages) + 1
    born, dies, multiples = [0] * count, [len(trace.ops)] * count, [0] * count
    for storage in trace.resident:  # one that is neither resident nor allocated was rewritten away
        multiples[storage] = 1
    block_input = -1
    for index, op in enumerate(trace.ops):
        for storage in op.allocates:
            born[storage] = index
            lasts = trace.storages[storage].role in ("activation", "gradient", "cache") and op.phase != "recompute"
            multiples[storage] = of_call[op.call] if lasts else 1
        for storage in op.frees:
            dies[storage] = index
        if op.kernel is ENTER and block_input < 0 and op.reads and trace.module_name(op) in stands_for:
            block_input = op.reads[0]
    sizes = np.array([storage.nbytes for storage in trace.storages] + [0], float)
    roles = np.array([storage.role for storage in trace.storages] + [""])
    is_typical = np.array([of_call[op.call] == 1 for op in trace.ops])
    units, ops = _units(trace, copies), sum(of_call[op.call] for op in trace.ops)
    arrays = sizes, np.array(multiples, float), roles, np.array([born, dies]), is_typical
    return Census(*_tally(played), units, ops, *arrays, block_input, played)


def _units(trace: Trace, copies: list[int]) -> list[Unit]:
    unit_of = units_of_modules(trace)
    trained = {op.reads[0] for op in trace.ops if op.kernel is GRADIENT_READY}
    owners = {number: index for index, module in enumerate(trace.modules) for number in module.parameters}
    totals: defaultdict[tuple[int, int], Counter[str]] = defaultdict(Counter, {(ROOT, 1): Counter()})
    for number, (_, spec, storage) in enumerate(trace.parameters):
        owner, trains = owners.get(number, ROOT), storage in trained
        totals[unit_of[owner], copies[owner]].update(
            stored_bytes=trace.storages[storage].nbytes,
            trained_bytes=spec.nbytes * trains,
            trained_elements=spec.numel * trains,
            tensors=trains,
        )
    return [
        Unit(total["stored_bytes"], total["trained_bytes"], total["trained_elements"], total["tensors"], count)
        for (_, count), total in totals.items()
    ]
