"""Counts the bytes that cross each cut: every tensor that is made before it and read after it."""

from collections import defaultdict
from functools import cache
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from dryfit._ir.trace import EXIT, Op, Phase
from dryfit._pipeline.pieces import Floats, Pieces


class Traffic(NamedTuple):
    """The bytes that cross each cut for one micro-batch. The first and last entries, the model's ends, are zero."""

    forward_bytes: Floats
    gradient_bytes: Floats
    returned_bytes: int  # the model's output
    last_reader: dict[int, int]  # the last piece that reads each storage that crosses a cut


class _Read(NamedTuple):
    """One read of a storage by a later piece than the one that made it."""

    piece: int
    nbytes: int
    is_view: bool
    has_gradient: bool


def traffic_of(pieces: Pieces, phase: Phase) -> Traffic:
    """Return the traffic of one phase, with the gradients that flow back for it."""
    trace = pieces.trace
    made, reads, returned_bytes = _reads_from_earlier_pieces(pieces, phase)
    forward, gradient = np.zeros(pieces.count + 2), np.zeros(pieces.count + 2)  # as differences from cut to cut
    for storage, later_reads in reads.items():
        # The trace knows storages and not views, so a storage crosses as far as it is read afterwards.
        whole, viewed, used, counted = trace.storages[storage].nbytes, 0, 0, 0
        totals = (forward, gradient) if any(read.has_gradient for read in later_reads) else (forward,)
        for read in reversed(later_reads):
            viewed, used = (max(viewed, read.nbytes), used) if read.is_view else (viewed, used + read.nbytes)
            more = min(whole, max(viewed, used)) - counted
            if more and read.piece > made[storage]:
                counted += more
                for total in totals:
                    total[made[storage] + 1] += more
                    total[read.piece + 1] -= more
    last_reader = {storage: later_reads[-1].piece for storage, later_reads in reads.items()}
    return Traffic(np.cumsum(forward)[:-1], np.cumsum(gradient)[:-1], returned_bytes, last_reader)


def _reads_from_earlier_pieces(pieces: Pieces, phase: Phase) -> tuple[dict[int, int], dict[int, list[_Read]], int]:
    """Return the piece that makes each storage, its reads by later pieces, and the bytes of the model's output."""
    trace, ops = pieces.trace, pieces.trace.ops
    own = [index for index, op in enumerate(ops) if op.phase == phase]
    inputs = {storage for storage in trace.resident if trace.storages[storage].role == "input"}
    weights = {parameter.storage for parameter in trace.parameters}
    exits = (index for index in reversed(own) if ops[index].kernel is EXIT and trace.module_of(ops[index]))
    loss_start = next(exits, len(ops)) if trace.workload.mode == "train" else len(ops)
    made = dict.fromkeys(inputs, 0)
    last_writers: dict[int, Op] = {}
    reads: defaultdict[int, list[_Read]] = defaultdict(list)
    nbytes_of, returned_bytes = cache(attrgetter("nbytes")), 0

    def returned(storage: int) -> int:
        op, whole = last_writers.get(storage), trace.storages[storage].nbytes  # which tensor parallelism has sliced
        return min(op.kernel.outputs[op.writes.index(storage)].nbytes, whole) if op else whole

    for index in own:
        op, piece = ops[index], pieces.of_op[index]
        kernel = op.kernel
        if kernel.trait == "marker":
            if kernel is EXIT and not trace.calls[op.call].module:
                returned_bytes = sum(map(returned, made.keys() & op.reads))
                for storage in made.keys() & op.reads:
                    reads[storage].append(_Read(piece, returned(storage), False, False))
            continue
        for storage, spec in zip(op.reads, kernel.inputs, strict=False):
            if made.get(storage, piece) < piece:
                is_target = index > loss_start and storage in inputs and not spec.is_float  # the last stage has it
                if not is_target:
                    reads[storage].append(_Read(piece, nbytes_of(spec), kernel.trait == "view", spec.requires_grad))
        if not (kernel.name == "aten._to_copy" and op.reads[0] in weights):  # each stage casts its own weights
            for storage in op.allocates:
                made[storage] = piece
        for storage in op.writes[: len(kernel.outputs)]:
            last_writers[storage] = op
    return made, reads, returned_bytes
