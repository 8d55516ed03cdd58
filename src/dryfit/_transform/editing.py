"""Tools that the rewrites share. None changes the trace that it is given."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from dryfit._ir.trace import GRADIENT_READY, Kernel, Op, Role, Storage, TensorSpec, Trace
from dryfit._workload.sharding_policy import MemoryDevice


class Edit:
    """Collects the storages that a rewrite adds, and the ops that it puts before and after the trace's own."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.storages = list(trace.storages)
        self.labels = dict(trace.labels)
        self.before: defaultdict[int, list[Op]] = defaultdict(list)
        self.after: defaultdict[int, list[Op]] = defaultdict(list)

    def new_storage(self, nbytes: int, role: Role, stream: int = 0, device: MemoryDevice = "gpu") -> int:
        self.storages.append(Storage(nbytes, role, stream, device))
        return len(self.storages) - 1

    def copy_of(self, storage: int) -> int:
        """Return a new storage that is like another."""
        self.storages.append(self.storages[storage])
        return len(self.storages) - 1

    def resize(self, storage: int, nbytes: int, unsharded_bytes: int = 0) -> None:
        self.storages[storage] = self.storages[storage]._replace(nbytes=nbytes, unsharded_bytes=unsharded_bytes)

    def spliced(self, ops: Iterable[Op]) -> list[Op]:
        """Return `ops`, which has one op for each of the trace's, with the added ops among them."""
        result: list[Op] = []
        for index, op in enumerate(ops):
            if index in self.before:
                result += self.before[index]
            result.append(op)
            if index in self.after:
                result += self.after[index]
        return result

    def finish(self, ops: Iterable[Op], **changes: Any) -> Trace:
        return replace(self.trace, ops=self.spliced(ops), storages=self.storages, labels=self.labels, **changes)


def renamed(op: Op, names: Mapping[int, int]) -> Op:
    """Return the op with its storages replaced as `names` says."""
    if names.keys().isdisjoint(op.reads + op.writes + op.allocates + op.frees):
        return op
    reads, writes, allocates, frees = (
        tuple(names.get(storage, storage) for storage in group)
        for group in (op.reads, op.writes, op.allocates, op.frees)
    )
    return Op(op.kernel, op.phase, op.call, reads, writes, allocates, frees, op.node, op.stream)


def gradients_of(ops: list[Op]) -> dict[int, tuple[int, int]]:
    """Map each weight's storage to its GRADIENT_READY op and its gradient's storage, in the order of those ops."""
    ready = {op.reads[0]: (index, op.writes[0]) for index, op in enumerate(ops) if op.kernel is GRADIENT_READY}
    return dict(sorted(ready.items(), key=lambda item: item[1]))


def copy_kernel(nbytes: int, tensors: int = 1) -> Kernel:
    flat = TensorSpec.flat(nbytes)
    return Kernel("dryfit.copy", (flat,), ("source",), (flat,), {"tensors": tensors})


def operands_of(kernel: Kernel) -> tuple[TensorSpec, ...]:
    return kernel.inputs + kernel.outputs


def ceil_div(total: int, parts: int) -> int:
    return -(-total // parts)
