"""Sizes the buffers that a chunk holds for all of a step's micro-batches at once.

torch.distributed.pipelining keeps a buffer for each micro-batch's input, and one for its output's gradient. Without
backward it keeps each output instead. In generation each micro-batch has its cache. Megatron allocates what it
receives when it arrives.
"""

from typing import NamedTuple

from dryfit._pipeline.pieces import Floats, Indices, Pieces, running_total
from dryfit._pipeline.traffic import Traffic
from dryfit._workload.mesh import mesh_of


class Buffers(NamedTuple):
    """A chunk's buffer bytes, as one term for the cut where it starts plus one for the cut where it ends."""

    at_start: Floats
    at_end: Floats

    def between(self, starts: Indices | int, ends: Indices | int) -> Floats:
        return self.at_start[starts] + self.at_end[ends]


def buffers_of(pieces: Pieces, traffic: Traffic) -> Buffers:
    trace, microbatches = pieces.trace, pieces.trace.workload.micro_batches_per_step
    received, sent = traffic.forward_bytes.copy(), traffic.forward_bytes.copy()
    received[0] = sum(trace.storages[s].nbytes for s in trace.resident if trace.storages[s].role == "input")
    sent[-1] = traffic.returned_bytes
    if trace.workload.trainer == "megatron":
        workload, stages = trace.workload, mesh_of(trace.workload).pipeline
        # A stage after the first has at most so many micro-batches in flight, each with the input that it received.
        in_flight = {"gpipe": microbatches, "interleaved": 2 * stages}.get(str(workload.schedule), stages - 1)
        return Buffers(min(in_flight, microbatches) * received, traffic.gradient_bytes.copy())
    if trace.workload.mode == "train":
        return Buffers(microbatches * received, microbatches * traffic.gradient_bytes)
    if trace.workload.mode == "infer":
        return Buffers(microbatches * received, (microbatches - 1) * sent)
    caches = (microbatches - 1) * running_total(_largest_caches(pieces))
    return Buffers(microbatches * received - caches, caches)


def _largest_caches(pieces: Pieces) -> list[int]:
    """Return the bytes of each piece's key-value cache after the last pass."""
    trace = pieces.trace
    last: dict[str, dict[int, int]] = {}
    for op, piece in zip(trace.ops, pieces.of_op, strict=True):
        for storage in op.writes:
            if storage >= 0 and trace.storages[storage].role == "cache" and op.kernel.trait != "view":
                last.setdefault(op.phase, {})[storage] = piece
    sizes = [0] * pieces.count
    for storage, piece in next(reversed(last.values()), {}).items():
        sizes[piece] += trace.storages[storage].nbytes
    return sizes
