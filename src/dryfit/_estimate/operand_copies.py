"""Finds the operands that torch copies inside an op, because its kernel cannot read their layout."""

from dryfit._estimate.convolution_scratch import copied_for_convolution, is_convolution
from dryfit._ir.flops import factor_positions
from dryfit._ir.trace import Kernel, TensorSpec

# How many of each op's first operands must be row-major.
_ROW_MAJOR_OPERANDS = {
    **dict.fromkeys(("aten._softmax", "aten._log_softmax", "aten._log_softmax_backward_data"), 1),
    **dict.fromkeys(("aten.native_layer_norm", "aten.native_group_norm"), 1),
    **dict.fromkeys(("aten.native_layer_norm_backward", "aten.native_group_norm_backward"), 2),
}


def copied_operands(kernel: Kernel) -> list[TensorSpec]:
    if count := _ROW_MAJOR_OPERANDS.get(kernel.name):
        return [spec for spec in kernel.inputs[:count] if not _is_contiguous(spec)]
    if is_convolution(kernel):
        return copied_for_convolution(kernel)
    factors = (kernel.inputs[factor] for factor in factor_positions(kernel) or ())
    return [spec for spec in factors if not _suits_cublas(spec)]


def _is_contiguous(spec: TensorSpec) -> bool:
    """Return whether a tensor is row-major. It goes by the order of the strides, which sharding an axis preserves."""
    strides = [stride for size, stride in zip(spec.shape, spec.strides, strict=True) if size > 1]
    return not strides or (strides == sorted(strides, reverse=True) and strides[-1] == 1)


def _suits_cublas(spec: TensorSpec) -> bool:
    """Return whether cuBLAS can read a matrix in place, without a contiguous copy."""
    strides = [stride for size, stride in zip(spec.shape[-2:], spec.strides[-2:], strict=True) if size > 1]
    return len(strides) < 2 or (1 in strides and 0 not in strides)
