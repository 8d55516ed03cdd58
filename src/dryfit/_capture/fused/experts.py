"""Sums a token's experts as Megatron does, so that their outputs are not saved.

Megatron multiplies by the router's weights inside the experts' activation. Bringing the rows back is then one kernel
that adds them up by token, and its backward needs only the order (core/transformer/moe/experts.py and moe_utils.py).
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(weights)
        return rows.sum(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        (weights,) = ctx.saved_tensors
        return gradient.unsqueeze(1).expand(*weights.shape, -1).contiguous(), torch.zeros_like(weights)


def expert_replacements() -> Iterator[tuple[Any, str, Any]]:
    """Yield what to replace in transformers' experts. Other threads share them, and their models are real."""
    file: Any = sys.modules.get("transformers.integrations.moe")
    if not (hasattr(file, "_unsort") and hasattr(file, "_weighted_sum")):  # an older one runs its own, larger sum
        return
    unsort, weighted_sum = file._unsort, file._weighted_sum

    def combine(rows: Tensor, weights: Tensor, *args: Any, **kwargs: Any) -> Any:
        return _Combine.apply(rows, weights) if rows.is_meta else weighted_sum(rows, weights, *args, **kwargs)

    yield file, "_unsort", lambda rows, order: rows if rows.is_meta else unsort(rows, order)
    yield file, "_weighted_sum", combine
