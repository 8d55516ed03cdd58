"""What crosses each cut: every tensor that is made before it and read after it."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from dryfit._estimate.pipeline.pieces import Floats, Pieces
from dryfit._record.trace import EXIT, Phase


class Traffic(NamedTuple):
    """Bytes for one micro-batch, by cut. Nothing crosses at either end."""

    forward_bytes: Floats
    gradient_bytes: Floats
    returned_bytes: int  # the model's output
    last_reader: dict[int, int]  # the last piece that reads each storage that crosses a cut


class _Read(NamedTuple):
    piece: int
    nbytes: int
    is_view: bool
    has_gradient: bool


def traffic_of(pieces: Pieces, phase: Phase) -> Traffic:
    trace = pieces.trace
    ops = [(op, piece) for op, piece in zip(trace.ops, pieces.of_op, strict=True) if op.phase == phase]
    inputs = {storage for storage in trace.resident if trace.storages[storage].role == "input"}
    weights = {parameter.storage for parameter in trace.parameters}
    exits = [index for index, (op, _) in enumerate(ops) if op.kernel is EXIT and trace.module_of(op)]
    loss_start = exits[-1] if exits and trace.workload.mode == "train" else len(ops)
    made = dict.fromkeys(inputs, 0)
    latest_bytes: dict[int, int] = {}
    reads: defaultdict[int, list[_Read]] = defaultdict(list)
    returned_bytes = 0
    for index, (op, piece) in enumerate(ops):
        kernel = op.kernel
        if kernel is EXIT and not trace.module_of(op):
            sizes = {s: latest_bytes.get(s, trace.storages[s].nbytes) for s in op.reads if s in made}
            returned_bytes = sum(sizes.values())
            for storage, nbytes in sizes.items():
                reads[storage].append(_Read(piece, nbytes, False, False))
        if kernel.trait == "marker":
            continue
        for storage, spec in zip(op.reads, kernel.inputs, strict=False):
            is_target = index > loss_start and storage in inputs and not spec.is_float  # given to the last stage
            if made.get(storage, piece) < piece and not is_target:
                reads[storage].append(_Read(piece, spec.nbytes, kernel.trait == "view", spec.requires_grad))
        if op.allocates and not (kernel.name == "aten._to_copy" and op.reads[0] in weights):  # each stage casts its own
            made.update(dict.fromkeys(op.allocates, piece))
        if piece == pieces.count - 1 or op.allocates:
            latest_bytes.update(zip(op.writes, (spec.nbytes for spec in kernel.outputs), strict=False))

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
