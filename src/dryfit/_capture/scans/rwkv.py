"""RWKV's weighted sum of keys and values (WKV), with the tensors that transformers makes around its CUDA kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dryfit._capture.scans.recording import Gradients, blank, blank_like, blanks_like, record

_OPERANDS = ("decay", "first", "key", "value")
_STATE_PARTS = 3  # a numerator, a denominator and their exponent


class _WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, has_state: bool, state: Sequence[Tensor] | None, *tensors: Tensor) -> Any:
        dtype = tensors[-1].dtype
        tensors = tuple((own.float() if dtype == torch.float16 else own).contiguous() for own in tensors)
        batch, _, channels = tensors[-1].shape
        output, last = blank_like(tensors[-1]), blank(batch, channels, _STATE_PARTS) if has_state else None
        read = dict(zip(_OPERANDS, tensors, strict=True)) | {f"state_{n}": part for n, part in enumerate(state or ())}
        record("wkv", read, [output, last])
        ctx.save_for_backward(*tensors, output)
        return output.to(dtype), None if last is None else list(last.unbind(2))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: None) -> Gradients:
        *tensors, output = ctx.saved_tensors
        read = {"output": output, "gradient": gradient.to(output.dtype).contiguous()}
        gradients = blanks_like(*tensors)
        record("wkv_backward", dict(zip(_OPERANDS, tensors, strict=True)) | read, gradients)
        return None, None, *gradients


def rwkv_linear_attention(*tensors: Tensor, state: Sequence[Tensor] | None = None, return_state: bool = False) -> Any:
    if tensors[-1].shape[1] == 1:  # transformers decodes without the kernel
        return NotImplemented
    return _WeightedSum.apply(return_state or state is not None, state, *tensors)
