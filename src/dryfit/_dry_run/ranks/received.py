"""Fills the tensors that a collective writes, as if every other rank held what this one does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dryfit._capture import propagation
from dryfit._capture.values import cell_of, is_inexact

aten = torch.ops.aten
_MAX_KNOWN_FLOATS = 2**12  # more are weights, gradients or activations, which nobody needs computed


def _apply(op: Any, target: Tensor, operand: Any) -> None:
    """Run an in-place op for its values alone: at once on the host, and lazily on the GPU."""
    operands = [each for each in (target, operand) if isinstance(each, Tensor)]
    if not any(each.is_meta for each in operands):
        op(target.data, operand)
    elif target.is_meta and is_inexact(target.dtype) and target.numel() > _MAX_KNOWN_FLOATS:
        forget(target)
    elif target.is_meta:
        propagation.propagate(op, (target, operand), {}, operands, target)


def forget(tensor: Tensor) -> None:
    if tensor.is_meta:
        cell_of(tensor).recipe = None


def copy(target: Tensor, source: Tensor) -> None:
    """Fill a tensor with copies of another, or with its beginning."""
    if target.shape == source.shape:
        _apply(aten.copy_.default, target, source.detach())
    elif not (source.numel() and target.is_contiguous() and source.is_contiguous()):
        forget(target)
    elif target.numel() % source.numel():
        flat_target, flat_source = target.detach().view(-1), source.detach().view(-1)
        for part in flat_target.split(source.numel()):
            _apply(aten.copy_.default, part, flat_source[: part.numel()])
    else:
        _apply(aten.copy_.default, target.detach().view(-1, source.numel()), source.detach().view(1, -1))


def reduce(tensor: Tensor, operation: str, ranks: int) -> None:
    """Combine a tensor with as many equal ones. A mean, a maximum and the like leave it as it is."""
    if operation in ("sum", "premul_sum") and tensor.dtype != torch.bool:
        _apply(aten.mul_.Scalar, tensor, ranks)
    elif operation == "product" and tensor.dtype != torch.bool:
        _apply(aten.pow_.Scalar, tensor, ranks)


def share_of(tensor: Tensor, rank: int, ranks: int, rows: Sequence[int] = ()) -> Tensor:
    """Return the part of a tensor that is meant for a rank. `rows` gives the parts' lengths if they differ."""
    return tensor.detach().split(list(rows))[rank] if rows else tensor.detach().reshape(ranks, -1)[rank]


def fill_from_peer(tensor: Tensor) -> None:
    """Fill what comes from a rank that does other work. Integers keep their values, and so stay valid indices."""
    if is_inexact(tensor.dtype):
        forget(tensor)
