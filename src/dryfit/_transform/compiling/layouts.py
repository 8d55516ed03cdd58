"""Decides, by Inductor's rule, whether torch.compile runs a graph's convolutions in channels-last."""

from dataclasses import replace

from dryfit._ir.flops import matrix_flops
from dryfit._ir.trace import Kernel, Op

_CONVOLUTIONS = ("aten.convolution", "aten.convolution_backward")
# What Inductor expects each sort of convolution to take in channels-last, as a share of its time in channels-first.
_EXPECTED_SHARES = {"grouped": 1.358, "small": 0.783, "narrowing": 0.725, "other": 0.823}


def with_chosen_layout(ops: list[Op], is_training: bool) -> list[Op]:
    """Return the ops, with their convolutions marked if they run in channels-last."""
    forward = [op.kernel for op in ops if op.kernel.name == _CONVOLUTIONS[0] and len(op.kernel.inputs[1].shape) == 4]
    sorts = [_sort_of(kernel) for kernel in forward]
    if is_training:
        is_chosen = "other" in sorts and not {"grouped", "narrowing"} & set(sorts)
    else:
        losses = ((_EXPECTED_SHARES[s] - 1) * (matrix_flops(k) or 0) for s, k in zip(sorts, forward, strict=True))
        is_chosen = sum(losses) < 0
    if not is_chosen:
        return ops
    marked = {
        kernel: replace(kernel, arguments={**kernel.arguments, "channels_last": True})
        for kernel in {op.kernel for op in ops}
        if kernel.name in _CONVOLUTIONS
    }
    return [op.running(marked[op.kernel]) if op.kernel in marked else op for op in ops]


def _sort_of(kernel: Kernel) -> str:
    outputs, inputs, height, _ = kernel.inputs[1].shape
    if kernel.arguments.get("groups", 1) > 1 and inputs > 1:
        return "grouped"
    if max(outputs, inputs) <= 64:
        return "small"
    return "narrowing" if 2 * outputs <= inputs and height > 1 else "other"
