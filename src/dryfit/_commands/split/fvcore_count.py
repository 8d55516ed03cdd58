"""Counts FLOPs for info.json as fvcore does: a multiply-add counts once, and attention's products not at all."""

from dryfit._ir.flops import matrix_flops
from dryfit._ir.kinds import kind_of
from dryfit._pipeline.pieces import Pieces

_PER_NORMALISED_ELEMENT = 5


def fvcore_flops(pieces: Pieces) -> list[int]:
    trace, totals = pieces.trace, [0] * pieces.count
    weights = {parameter.storage for parameter in trace.parameters}
    for op, piece in zip(trace.ops, pieces.of_op, strict=True):
        kind = kind_of(op.kernel)
        if op.reads and weights.issuperset(op.reads):  # a weight that is cast or normalised is still one
            weights.update(op.allocates)
        elif kind == "norm":
            totals[piece] += _PER_NORMALISED_ELEMENT * op.kernel.inputs[0].numel
        elif kind in ("matmul", "convolution", "rnn") and not weights.isdisjoint(op.reads):
            totals[piece] += (matrix_flops(op.kernel) or 0) // 2
    return totals
