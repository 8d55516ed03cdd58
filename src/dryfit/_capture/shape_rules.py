"""Output layouts for ops whose meta kernel is missing, or differs from the CUDA kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dryfit._capture.torch_private import OpOverload

aten = torch.ops.aten
ShapeRule = Callable[..., Any]

# Values that cuDNN keeps for backward, in hidden sizes a step, by its RNN mode: ReLU, tanh, LSTM, GRU.
_RNN_RESERVE_WIDTHS = (1, 1, 5, 6)


def is_channels_last(tensor: Tensor) -> bool:
    """Return whether torch would suggest channels-last. Strides that fit both layouts count as contiguous."""
    if tensor.dim() not in (4, 5) or tensor.stride(1) == 0:
        return False
    least = tensor.stride(1)
    for axis in (1, *range(tensor.dim() - 1, 1, -1), 0):
        if tensor.shape[axis] == 0 or tensor.stride(axis) < least or (axis == 0 and least == tensor.stride(1)):
            return False
        least = tensor.stride(axis) * max(tensor.shape[axis], 1)
    return True


def channels_last_format(tensor: Tensor) -> torch.memory_format:
    return torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d


def _in_convolution_layout(result: Tensor | None, image: Tensor, weight: Tensor) -> Tensor | None:
    if result is None or result.dim() < 4:
        return result
    keeps = is_channels_last(image) or is_channels_last(weight)
    return torch.empty_like(result, memory_format=channels_last_format(result) if keeps else torch.contiguous_format)


def _convolution(image: Tensor, weight: Tensor, *rest: Any) -> Tensor | None:
    transposed, groups = rest[4], rest[6]
    channels = weight.shape[0] if transposed else weight.shape[1] * groups
    if image.shape[1] != channels:
        raise RuntimeError(f"a convolution over {channels} channels was given an input of shape {tuple(image.shape)}")
    return _in_convolution_layout(aten.convolution.default(image, weight, *rest), image, weight)


def _convolution_backward(gradient: Tensor, image: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    results = aten.convolution_backward.default(gradient, image, weight, *rest)
    return tuple(
        _in_convolution_layout(result, image, weight) if wanted else None
        for result, wanted in zip(results, rest[-1], strict=True)
    )


def _grouped_mm(
    left: Tensor, right: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    if left.shape[-1] != right.shape[-2]:
        raise RuntimeError(f"grouped_mm cannot multiply {tuple(left.shape)} by {tuple(right.shape)}")
    shape = [left.shape[-2], right.shape[-1]]
    if left.dim() == right.dim():
        shape.insert(0, left.shape[0] if offs is None else offs.shape[0])
    return left.new_empty(shape, dtype=out_dtype or left.dtype)


def _ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: list[int], target_lengths: list[int], *_: Any
) -> tuple[Tensor, Tensor]:
    steps, batch = log_probs.shape[:2]
    return log_probs.new_empty(batch), log_probs.new_empty(batch, steps, 2 * max(target_lengths) + 1)


def _fused_rms_norm(hidden: Tensor, normalized_shape: list[int], *_: Any) -> tuple[Tensor, Tensor]:
    rows = (*hidden.shape[: -len(normalized_shape)], *[1] * len(normalized_shape))
    return hidden.new_empty(hidden.shape), hidden.new_empty(rows, dtype=torch.float32)


def _fused_rms_norm_backward(
    gradient: Tensor, hidden: Tensor, shape: list[int], scale: Tensor, weight: Tensor | None, wanted: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    return (
        hidden.new_empty(hidden.shape) if wanted[0] else None,
        torch.empty_like(weight) if wanted[1] and weight is not None else None,
    )


def _cudnn_rnn(
    sequence: Tensor, weights: list[Tensor], stride: int, flat: Any, hidden: Tensor, cell: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    mode, hidden_size, projection_size, layers, batch_first, _, train, bidirectional, batch_sizes, _ = rest
    directions = 2 if bidirectional else 1
    width = directions * (projection_size or hidden_size)
    if batch_first and not batch_sizes:  # cuDNN writes time-major, and torch hands back the transpose
        batch, steps = sequence.shape[:2]
        output = sequence.new_empty_strided((batch, steps, width), (width, batch * width, 1))
    else:
        output = sequence.new_empty(*sequence.shape[:-1], width)
    kept_per_step = layers * directions * hidden_size * _RNN_RESERVE_WIDTHS[mode] + (layers - 1) * width
    reserve_bytes = sequence.shape[:-1].numel() * kept_per_step * sequence.element_size() if train else 0
    return (
        output,
        hidden.new_empty(hidden.shape),
        hidden.new_empty(0 if cell is None else cell.shape),
        sequence.new_empty(reserve_bytes, dtype=torch.uint8),
        sequence.new_empty(0),  # the weights are flat already, so there is no copy
    )


def _cudnn_rnn_backward(
    sequence: Tensor, weights: list[Tensor], stride: int, flat: Any, hidden: Tensor, cell: Tensor | None, *rest: Any
) -> tuple[Any, ...]:
    return (
        sequence.new_empty(sequence.shape),
        hidden.new_empty(hidden.shape),
        None if cell is None else cell.new_empty(cell.shape),
        [torch.empty_like(weight) for weight in weights] if rest[-1][3] else [],
    )


def _fused_gru_cell(input_gates: Tensor, hidden_gates: Tensor, hidden: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return hidden.new_empty(hidden.shape), hidden.new_empty(hidden.shape[0], 5 * hidden.shape[1])


def _fused_gru_cell_backward(gradient: Tensor, kept: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    batch, size = gradient.shape
    biases = [gradient.new_empty(3 * size) if has_bias else None for _ in range(2)]
    return (*(gradient.new_empty(batch, gates * size) for gates in (3, 3, 1)), *biases)


def _attention_backward_with_bias(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *rest: Any, **_: Any
) -> tuple[Tensor | None, ...]:
    """Return the gradients' layouts. The meta kernel wrongly gives grouped keys the query's head count."""
    wants_bias = rest[5][3] and bias is not None
    gradients = (
        torch.empty_permuted(operand.shape, (0, 2, 1, 3), dtype=operand.dtype, device="meta")
        for operand in (query, key, value)
    )
    return (*gradients, bias.new_empty(bias.shape) if wants_bias and bias is not None else None)


SHAPE_RULES: dict[OpOverload, ShapeRule] = {
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    aten._grouped_mm.default: _grouped_mm,
    aten._ctc_loss.default: _ctc_loss,
    aten._ctc_loss_backward.default: lambda gradient, log_probs, *_: log_probs.new_empty(log_probs.shape),
    aten._fused_rms_norm.default: _fused_rms_norm,
    aten._fused_rms_norm_backward.default: _fused_rms_norm_backward,
    aten._cudnn_rnn.default: _cudnn_rnn,
    aten._cudnn_rnn_backward.default: _cudnn_rnn_backward,
    aten._thnn_fused_gru_cell.default: _fused_gru_cell,
    aten._thnn_fused_gru_cell_backward.default: _fused_gru_cell_backward,
    aten._scaled_dot_product_efficient_attention_backward.default: _attention_backward_with_bias,
}
