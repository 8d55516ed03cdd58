"""The short depthwise convolution of causal_conv1d 1.7. Its input is batch x channels x tokens."""

from typing import Any

import torch
from torch import Tensor

from dryfit._capture.scans.recording import Gradients, blank_like, blanks_like, record, with_unit_stride

_WIDTHS = range(2, 5)
_ACTIVATIONS = (None, "silu", "swish")


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output = blank_like(x)
    record("causal_conv", {"x": x, "weight": weight, "bias": bias}, [output])
    return output


def convolve_backward(
    gradient: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, into: Tensor | None = None
) -> Gradients:
    """Return the gradients of the three operands. That of `x` is written to `into`, if there is one."""
    gradients = (blank_like(x) if into is None else into, *blanks_like(weight, bias))
    inputs = {"x": x, "weight": weight, "bias": bias, "gradient": gradient, "into": into}
    record("causal_conv_backward", inputs, gradients)
    return gradients


class _CausalConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = with_unit_stride(x, 1, 2)
        ctx.save_for_backward(x, weight, bias)
        return convolve(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        return convolve_backward(with_unit_stride(gradient, 1, 2), *ctx.saved_tensors)


def causal_conv1d_fn(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, dilation: int = 1, **_: Any
) -> Any:
    if dilation != 1 or weight.shape[-1] not in _WIDTHS or activation not in _ACTIVATIONS:
        return NotImplemented
    return _CausalConvolution.apply(x, weight, bias)


def causal_conv1d_update(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Any:
    if weight.shape[-1] not in _WIDTHS or activation not in _ACTIVATIONS:
        return NotImplemented
    output = blank_like(x)
    record("causal_conv_step", {"state": state, "x": x, "weight": weight, "bias": bias}, [state, output])
    return output
