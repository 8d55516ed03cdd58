"""Decides which of a graph's tensors Inductor gives a buffer, and how long each buffer is needed."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from dryfit._ir.kinds import kind_of
from dryfit._ir.trace import BACKWARD_PHASES, HOST, Op
from dryfit._transform.compiling.regions import Regions, is_fusable
from dryfit._transform.editing import Edit
from dryfit._transform.lifetimes import last_uses

# Inductor's realize_reads_threshold and realize_acc_reads_threshold: an expression over more buffers than this is
# stored, if several kernels use it and if one does.
_MOST_READS_WHEN_REUSED = 4
_MOST_READS = 8
_IN_STEP_KINDS = ("elementwise", "norm", "softmax")  # they read each element where they write it, as a cast does


class Buffers(NamedTuple):
    inlined: set[int]  # computed inside the kernels that read them, and never stored
    needed_until: dict[int, int]  # the last op whose kernel reads each buffer
    overwritten: dict[int, int]  # the dying buffer that each of these results takes over


def plan_buffers(edit: Edit, ops: list[Op], regions: Regions, inner: Collection[int]) -> Buffers:
    """Plan the storages in `inner`, which nothing outside their graph sees and no op changes."""
    readers: defaultdict[int, list[int]] = defaultdict(list)
    for index, op in enumerate(ops):
        if op.kernel.trait != "marker":
            for storage in op.reads:
                readers[storage].append(index)
    runs = _runs(ops, regions)
    sources: dict[int, dict[int, bool]] = {}  # the buffers behind each inlined tensor, and whether it reads in step
    needed_until = last_uses(ops)
    stored: list[tuple[int, int, dict[int, bool]]] = []
    for index, op in enumerate(ops):
        if not is_fusable(op.kernel):
            continue
        read = _buffers_read(op, sources)
        for storage in op.allocates:
            users = [ops[reader] for reader in readers[storage]]
            most = _MOST_READS_WHEN_REUSED if len({runs[reader] for reader in readers[storage]}) > 1 else _MOST_READS
            if storage in inner and len(read) <= most and _can_inline(op, storage, users):
                sources[storage] = read | dict.fromkeys(op.allocates[1:], False)
            elif storage in inner and storage == op.writes[0]:
                stored.append((index, storage, read))
        if not sources.keys() >= set(op.writes):
            for storage in read:
                needed_until[storage] = max(needed_until[storage], index)
    overwritten: dict[int, int] = {}
    for index, storage, read in stored:
        for source in (source for source, is_in_step in read.items() if is_in_step and source in inner):
            if needed_until[source] == index and edit.storages[source].nbytes == edit.storages[storage].nbytes:
                overwritten[storage] = overwritten.get(source, source)
                break
    for storage, buffer in overwritten.items():
        needed_until[buffer] = max(needed_until[buffer], needed_until[storage])
    return Buffers(set(sources), needed_until, overwritten)


def _runs(ops: list[Op], regions: Regions) -> list[int]:
    """Number the stretches of ops between two library kernels. One kernel can serve a whole stretch."""
    runs, run = [], 0
    place: tuple[int, bool, bool] | None = None
    for op in ops:
        if op.kernel.trait != "marker":
            previous, place = place, (regions.of(op), op.phase in BACKWARD_PHASES, is_fusable(op.kernel))
            run += place != previous
        runs.append(run)
    return runs


def _buffers_read(op: Op, sources: dict[int, dict[int, bool]]) -> dict[int, bool]:
    """Return the buffers that an op's kernel reads, and whether it could write its result over each."""
    is_in_step = kind_of(op.kernel) in _IN_STEP_KINDS or op.kernel.name == "aten._to_copy"
    read: dict[int, bool] = {}
    for storage, spec in zip(op.reads, op.kernel.inputs, strict=False):
        if storage != HOST:
            is_alike = is_in_step and bool(op.kernel.outputs) and spec.numel == op.kernel.outputs[0].numel
            for buffer, was_in_step in sources.get(storage, {storage: True}).items():
                read[buffer] = read.get(buffer, True) and was_in_step and is_alike
    return read


def _can_inline(op: Op, storage: int, users: list[Op]) -> bool:
    """Sums, a norm's statistics and what is saved for backward are stored, and so is what is read out of order."""
    if storage != op.writes[0] or kind_of(op.kernel) in ("reduction", "pooling"):
        return False
    is_backward = op.phase in BACKWARD_PHASES
    return all(
        is_fusable(user.kernel)
        and (user.phase in BACKWARD_PHASES) == is_backward
        and not (user.reads[0] == storage and _reads_out_of_order(user))
        for user in users
    )


def _reads_out_of_order(op: Op) -> bool:
    return kind_of(op.kernel) in ("pooling", "gather") and not op.kernel.name.startswith("aten.nll_loss")
