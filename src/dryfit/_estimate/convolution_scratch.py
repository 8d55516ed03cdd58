"""Sizes the temporaries of a convolution on CUDA: torch's own copies, and an allowance for cuDNN's scratch."""

import math

from dryfit._estimate.channels_last import is_channels_last
from dryfit._ir.trace import Kernel, TensorSpec

_CONVOLUTIONS = ("aten.convolution", "aten._convolution", "aten.convolution_backward")
_ALIGNMENT_BYTES = 16  # of a pixel's channels, which tensor cores need


def is_convolution(kernel: Kernel) -> bool:
    return kernel.name in _CONVOLUTIONS


def copied_for_convolution(kernel: Kernel) -> list[TensorSpec]:
    """Return the inputs that torch first copies, since they are not in the convolution's layout."""
    inputs = kernel.inputs[: 3 if kernel.name.endswith("backward") else 2]
    channels_last = _runs_channels_last(kernel)
    return [spec for spec in inputs if not _is_in_order(spec, channels_last)]


def cudnn_scratch_bytes(kernel: Kernel) -> int:
    """Return an allowance for the scratch of a convolution's fast plans.

    cuDNN picks its plan on the card, so the size cannot be known. Its tensor-core kernels work on channels-last tensors
    with aligned channels, so this allows one such copy of each operand that is laid out otherwise.
    """
    if not is_convolution(kernel):
        return 0
    image, weight, output = _operands(kernel)
    if weight.shape[1] == 1 and kernel.arguments.get("groups", 1) > 1:  # depthwise kernels read either layout
        return 0
    channels_last, total = _runs_channels_last(kernel), 0
    for spec in (image, weight, output):
        channel_bytes = spec.shape[1] * spec.item_bytes
        if channel_bytes % _ALIGNMENT_BYTES or not channels_last:
            padded_bytes = math.ceil(channel_bytes / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
            total += spec.shape[0] * math.prod(spec.shape[2:]) * padded_bytes
    return total


def _operands(kernel: Kernel) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
    """Return the image, the weight and the output, or in backward the output's gradient."""
    if kernel.name.endswith("backward"):
        return kernel.inputs[1], kernel.inputs[2], kernel.inputs[0]
    return kernel.inputs[0], kernel.inputs[1], kernel.outputs[0]


def _runs_channels_last(kernel: Kernel) -> bool:
    return any(is_channels_last(spec) and _is_in_order(spec, True) for spec in _operands(kernel)[:2])


def _is_in_order(spec: TensorSpec, channels_last: bool) -> bool:
    """Return whether the strides fall in the layout's order. Sharding an axis keeps only their order."""
    axes = [0, *range(2, len(spec.shape)), 1] if channels_last else range(len(spec.shape))
    strides = [spec.strides[axis] for axis in axes if spec.shape[axis] > 1]
    return not strides or (strides == sorted(strides, reverse=True) and strides[-1] == 1)
