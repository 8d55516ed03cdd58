"""Chooses what a compiled graph saves for backward, by the rules of torch's min_cut_rematerialization_partition."""

import math
import re
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import replace
from functools import lru_cache

from dryfit._ir.kinds import kind_of
from dryfit._ir.trace import BACKWARD_PHASES, HOST, Kernel, Op
from dryfit._transform.compiling.min_cut import cheapest_to_save
from dryfit._transform.compiling.regions import EAGER, Regions, is_fusable, values_read
from dryfit._transform.editing import Edit, renamed
from dryfit._transform.lifetimes import without_work

_CHEAP = re.compile(r"aten\.(_to_copy|clone|index|index_select|gather|(new_)?(zeros|ones|full)(_like)?|arange)")
_UNFUSED_COST = 2  # a tensor that no kernel writes anyway must be written to be saved
_COST_PER_HOP = 1.1  # which favours tensors that are close to backward
_MOST_HOPS = 100


def rematerialize(edit: Edit, ops: list[Op], regions: Regions, mutated: Container[int]) -> list[Op]:
    """Return the ops with backward computing again what is not worth saving, and each recomputation just in time."""
    by_region: defaultdict[int, list[Op]] = defaultdict(list)
    for op in ops:
        if op.kernel.trait != "marker" and regions.of(op) != EAGER:
            by_region[regions.of(op)].append(op)
    names: dict[int, dict[int, int]] = {}
    again: list[Op] = []
    resident = set(edit.trace.resident)
    for region, own in by_region.items():
        copies = list(_Graph(edit, own, mutated, resident).recomputed_ops())
        names[region] = {op.writes[0]: edit.copy_of(op.writes[0]) for op in copies}
        again += (renamed(op, names[region]) for op in copies)
    start = next((index for index, op in enumerate(ops) if op.phase in BACKWARD_PHASES), len(ops))
    backward = [_reading(op, names.get(regions.of(op), {})) for op in ops[start:]]
    return ops[:start] + _on_demand(again + backward, regions)


def _reading(op: Op, names: dict[int, int]) -> Op:
    if op.kernel.trait == "marker" or names.keys().isdisjoint(op.reads):
        return op
    return replace(op, reads=tuple(names.get(storage, storage) for storage in op.reads))


def _on_demand(ops: list[Op], regions: Regions) -> list[Op]:
    """Delay each compiled recomputation until its result is read. One whose result is never read does not run."""
    result: list[Op] = []
    waiting: dict[int, Op] = {}
    writers: defaultdict[int, list[int]] = defaultdict(list)
    for index, op in enumerate(ops):
        if op.phase == "recompute" and op.writes and regions.of(op) != EAGER:
            waiting[index] = replace(op, frees=())
            for storage in {*op.writes, *op.allocates} - {HOST}:
                writers[storage].append(index)
            result += without_work(op)
            continue
        wanted = [*values_read(op), *op.writes] if op.writes or op.kernel.trait != "marker" else []
        due: dict[int, Op] = {}
        while wanted:
            for writer in writers.pop(wanted.pop(), ()):
                if writer in waiting:
                    due[writer] = waiting.pop(writer)
                    wanted += due[writer].reads
        result += (due[writer] for writer in sorted(due))
        result.append(op)
    return result


@lru_cache(maxsize=2**14)
def _is_cheap(kernel: Kernel) -> bool:
    """Return whether an op's first output is pointwise in its inputs and its other outputs, such as a norm's means."""
    is_pointwise = kind_of(kernel) in ("elementwise", "norm", "softmax") and not kernel.name.endswith("_")
    return is_fusable(kernel) and bool(kernel.outputs) and (is_pointwise or bool(_CHEAP.fullmatch(kernel.name)))


@lru_cache(maxsize=2**12)
def _given_its_statistics(kernel: Kernel) -> Kernel:
    """Return the kernel that makes an op's first output from its inputs and its other outputs."""
    others = kernel.outputs[1:]
    if not others:
        return kernel
    return replace(
        kernel,
        inputs=kernel.inputs + others,
        input_names=kernel.input_names + ("saved",) * len(others),
        outputs=kernel.outputs[:1],
        arguments={**kernel.arguments, "training": False},
    )


class _Graph:
    """One region's forward ops, and what its backward reads of them."""

    def __init__(self, edit: Edit, ops: list[Op], mutated: Container[int], resident: Container[int]) -> None:
        self._storages, self._resident = edit.storages, resident
        self._forward = [op for op in ops if op.phase not in BACKWARD_PHASES]
        self._makers = {storage: op for op in self._forward for storage in op.allocates}
        self._readers: defaultdict[int, list[int]] = defaultdict(list)
        for index, op in enumerate(self._forward):
            for storage in op.reads:
                self._readers[storage].append(index)
        backward = [op for op in ops if op.phase in BACKWARD_PHASES]
        self._needed = {s for op in backward for s in values_read(op) if s in self._makers or s in self._readers}
        self._needed.discard(HOST)
        # To recompute what a library's kernel reads would cost a kernel of its own.
        written_out = {storage for op in backward if not is_fusable(op.kernel) for storage in op.reads}
        late = self._ops_far_from_an_input()
        self._inputs = {
            op.writes[0]: [storage for storage in op.reads + op.writes[1:] if storage != HOST]
            for index, op in enumerate(self._forward)
            if op.writes and _is_cheap(op.kernel) and index not in late and op.allocates[:1] == op.writes[:1]
            if op.writes[0] not in written_out and op.writes[0] not in mutated
        }

    def recomputed_ops(self) -> Iterator[Op]:
        """Yield the ops that backward runs again, in their order."""
        hops = self._hops_to_backward()
        costs = {storage: self._cost(storage, count) for storage, count in hops.items()}
        saved = cheapest_to_save(self._needed, self._inputs, costs)
        wanted, recomputed = list(self._needed), set()
        while wanted:
            if (storage := wanted.pop()) not in saved and storage not in recomputed:
                recomputed.add(storage)
                wanted += self._inputs[storage]
        for op in self._forward:
            if op.writes and op.writes[0] in recomputed:
                kernel, output = _given_its_statistics(op.kernel), op.writes[:1]
                yield Op(kernel, "recompute", op.call, op.reads + op.writes[1:], output, output)

    def _ops_far_from_an_input(self) -> set[int]:
        """Return the ops that read a tensor after a library's kernel has depended on it, as a residual sum does."""
        first_library_op: dict[int, float] = {}
        for index, op in reversed(list(enumerate(self._forward))):
            reached = (first_library_op.get(storage, math.inf) for storage in op.allocates)
            first = min(reached, default=math.inf) if is_fusable(op.kernel) else index
            for storage in op.reads:
                first_library_op[storage] = min(first, first_library_op.get(storage, math.inf))
        return {i for s, readers in self._readers.items() if s != HOST for i in readers if i > first_library_op[s]}

    def _hops_to_backward(self) -> dict[int, int]:
        """Return the tensors that could be saved, each with its distance from one that backward reads."""
        hops, queue = dict.fromkeys(self._needed, 1), list(self._needed)
        for storage in queue:
            for source in self._inputs.get(storage, ()):
                if source not in hops:
                    hops[source] = hops[storage] + 1
                    queue.append(source)
        return hops

    def _cost(self, storage: int, hops: int) -> int:
        if storage in self._resident and self._storages[storage].role != "input":
            return 0
        maker, readers = self._makers.get(storage), [self._forward[i] for i in self._readers.get(storage, ())]
        is_fused = maker is not None and readers and all(is_fusable(op.kernel) for op in (maker, *readers))
        nbytes = self._storages[storage].nbytes * (_UNFUSED_COST if is_fused else 1)
        return int(nbytes * _COST_PER_HOP ** min(hops, _MOST_HOPS))
