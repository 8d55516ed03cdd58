"""Keeps ops fused that CUDA runs as one kernel and that the meta device would decompose."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dryfit._capture import torch_private
from dryfit._capture.assumptions import Assumed
from dryfit._capture.attention import scaled_dot_product_attention
from dryfit._capture.autocast import cast_for_matmul
from dryfit._capture.operators import by_name
from dryfit._capture.shape_rules import channels_last_format, is_channels_last
from dryfit._capture.torch_private import OpOverload
from dryfit._capture.traced_gpu import TRACED_GPU

aten = torch.ops.aten

_CUDNN_RNN_MODES = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}


def _dropout(hidden: Tensor, probability: float, train: bool) -> Any:
    if train and 0 < probability < 1 and hidden.numel():
        return aten.native_dropout(hidden, probability, train)[0]
    return NotImplemented


def _softmax(kernel: OpOverload, scores: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    if scores.dtype == torch.float16 and dtype == torch.float32:  # bf16 is converted first, on CUDA too
        return kernel(scores, dim, True)
    return NotImplemented


def _batch_norm(
    image: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor | None, variance: Tensor | None, *rest: Any
) -> Any:
    training, momentum, epsilon, cudnn_enabled = rest
    if weight is None or bias is None or not cudnn_enabled or image.dim() < 3 or not image.numel():
        return NotImplemented
    if image.dtype == torch.bfloat16 or weight.dtype != torch.float32 or (mean is None and not training):
        return NotImplemented
    if weight.numel() != image.shape[1]:
        return NotImplemented  # torch words the error
    layout = channels_last_format(image) if is_channels_last(image) else torch.contiguous_format
    image = image.contiguous(memory_format=layout)
    return aten.cudnn_batch_norm(image, weight, bias, mean, variance, training, momentum, epsilon)[0]


class _FusedRmsNorm(torch.autograd.Function):
    """The fused RMS norm with its derivative, which torch registers only on devices that have the kernel."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, shape: list[int], weight: Tensor | None, epsilon: float | None) -> Any:
        with torch_private.below_autograd():
            output, scale = aten._fused_rms_norm(hidden, shape, weight, epsilon)
        ctx.save_for_backward(hidden, scale, weight)
        ctx.shape = shape
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, scale, weight = ctx.saved_tensors
        wanted = [ctx.needs_input_grad[0], ctx.needs_input_grad[2]]
        for_hidden, for_weight = aten._fused_rms_norm_backward(gradient, hidden, ctx.shape, scale, weight, wanted)
        return for_hidden, None, for_weight, None


def _rms_norm(hidden: Tensor, shape: list[int], weight: Tensor | None = None, epsilon: float | None = None) -> Any:
    is_regular = list(hidden.shape[-len(shape) :]) == list(shape) and not is_channels_last(hidden)
    if is_regular and (weight is None or weight.dtype == hidden.dtype):
        return _FusedRmsNorm.apply(hidden.contiguous(), shape, weight, epsilon)
    return NotImplemented


def _rnn(kind: str, sequence: Tensor, state: Any, weights: list[Tensor], *rest: Any, batch_sizes: Any = ()) -> Any:
    _, layers, dropout, train, bidirectional, batch_first = rest
    hidden, cell = state if kind == "lstm" else (state, None)
    hidden_size = (hidden if cell is None else cell).shape[2]
    projection_size = 0 if hidden.shape[2] == hidden_size else hidden.shape[2]
    weights_per_layer = len(weights) // (layers * (2 if bidirectional else 1))
    if train:
        TRACED_GPU.get().log.assume(Assumed.RNN_RESERVE)
    sequence, weights, hidden, cell = cast_for_matmul((sequence, weights, hidden, cell))
    sizes = (_CUDNN_RNN_MODES[kind], hidden_size, projection_size, layers)
    options = (batch_first, dropout, train, bidirectional, list(batch_sizes), None)
    results = aten._cudnn_rnn(sequence, weights, weights_per_layer, None, hidden, cell, *sizes, *options)
    return results[: 2 if cell is None else 3]


def _packed_rnn(kind: str, rows: Tensor, batch_sizes: Tensor, *rest: Any) -> Any:
    return _rnn(kind, rows, *rest, False, batch_sizes=batch_sizes.tolist())


def _cell(
    fused: OpOverload, step: Tensor, state: Any, input_weight: Tensor, hidden_weight: Tensor, *biases: Tensor | None
) -> Any:
    is_lstm = isinstance(state, list | tuple)
    hidden, carried = state if is_lstm else (state, state)
    results = fused(step @ input_weight.t(), hidden @ hidden_weight.t(), carried, *biases)
    return results[:2] if is_lstm else results[0]


def _with_dense_gradient(op: OpOverload, *args: Any) -> Any:
    """Run a sparse embedding with a dense gradient, because sparse tensors cannot be traced."""
    named = by_name(op, args, {})
    if not named["sparse"]:
        return NotImplemented
    if torch.is_grad_enabled():
        TRACED_GPU.get().log.assume(Assumed.DENSE_GRADIENT)
    return op(**named | {"sparse": False})


def _register(op: OpOverload, on_cuda: Callable[..., Any]) -> None:
    """Override an op for meta tensors. `on_cuda` returns NotImplemented to fall back to torch's own kernel."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        result = on_cuda(*args, **kwargs) if args[0].is_meta else NotImplemented
        return op(*args, **kwargs) if result is NotImplemented else result

    torch_private.KERNEL_LAYER.register(op, kernel)


_register(aten.scaled_dot_product_attention.default, scaled_dot_product_attention)
_register(aten.dropout.default, _dropout)
_register(aten.softmax.int, partial(_softmax, aten._softmax.default))
_register(aten.log_softmax.int, partial(_softmax, aten._log_softmax.default))
_register(aten.batch_norm.default, _batch_norm)
_register(aten.rms_norm.default, _rms_norm)
_register(aten.lstm_cell.default, partial(_cell, aten._thnn_fused_lstm_cell.default))
_register(aten.gru_cell.default, partial(_cell, aten._thnn_fused_gru_cell.default))
for _op in (aten.embedding.default, aten.embedding_bag.default, aten.embedding_bag.padding_idx):
    _register(_op, partial(_with_dense_gradient, _op))
for _kind in _CUDNN_RNN_MODES:
    _register(getattr(aten, _kind).input, partial(_rnn, _kind))
    _register(getattr(aten, _kind).data, partial(_packed_rnn, _kind))
