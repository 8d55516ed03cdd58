"""What one kernel does: its FLOPs and the bytes that it moves."""

from typing import NamedTuple

from dryfit._ir.flops import matrix_flops
from dryfit._ir.kinds import Kind, kind_of
from dryfit._ir.trace import Kernel, Trace

_COMPUTING_KINDS = ("norm", "softmax", "pooling", "reduction", "elementwise")


class Work(NamedTuple):
    kind: Kind
    flops: int
    elementwise_flops: int  # one for each element of the op's largest tensor
    bytes_moved: int  # each operand read once and each result written once


def work_of(kernel: Kernel) -> Work:
    kind, flops = kind_of(kernel), matrix_flops(kernel)
    if kind == "unknown" and flops is not None:
        kind = "matmul" if flops else "elementwise"
    largest = max((spec.numel for spec in kernel.inputs + kernel.outputs), default=0)
    return Work(kind, flops or 0, largest if kind in _COMPUTING_KINDS else 0, _bytes_moved(kernel, kind))


def work_by_kernel(trace: Trace) -> dict[Kernel, Work]:
    return {kernel: work_of(kernel) for kernel in {op.kernel for op in trace.ops}}


def _bytes_moved(kernel: Kernel, kind: Kind) -> int:
    if kind == "free":
        return 0
    read = [spec.nbytes for spec in kernel.inputs]
    written = sum(spec.nbytes for spec in kernel.outputs)
    if kind == "fill":
        return written
    if kernel.name == "aten.copy_":
        return read[1] + written
    if kind == "gather" and read:  # only the rows that are picked are read
        return min(read[0], written) + sum(read[1:]) + written
    if kind == "scatter" and kernel.name.endswith("_"):  # only the rows that are hit are updated
        return sum(read[1:]) + 2 * min(written, max(read[1:], default=0))
    if "offs" in kernel.input_names and len(kernel.inputs[1].shape) == 3:  # experts without tokens are not read
        experts, rows = kernel.inputs[1].shape[0], kernel.inputs[0].shape[-2]
        read[1] = read[1] * min(rows, experts) // max(experts, 1)
    return sum(read) + written


def uncounted_warnings(names: list[str]) -> list[str]:
    advice = "Any matrix work in them is missing; dryfit.register_flops adds a rule"
    return [f"These ops have no FLOP rule: {', '.join(sorted(names))}. {advice}"] if names else []
