"""Rules that compute one box of an op's large result from boxes of its operands. Other ops take theirs whole."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dryfit._capture import boxes
from dryfit._capture.boxes import Box
from dryfit._capture.operators import Operator
from dryfit._capture.values import PieceMemo, PieceRule, View, is_inexact

Run = Callable[[list[Tensor]], Tensor]  # the op itself, on real operands

_UNTAGGED_POINTWISE = {"_to_copy", "clone", "copy", "fill", "zero", "masked_fill", "where", "rsub", "floor_divide"}
_ALONG_ONE_AXIS = {"cumsum", "cumprod", "sort", "gather", "scatter", "scatter_add", "_softmax"}
_FILLS = {"zeros": 0, "ones": 1}
_REDUCTIONS = {"any": "any", "all": "all", "sum": "sum", "amax": "amax", "amin": "amin", "max": "amax", "min": "amin"}
_REDUCTIONS |= {"_is_any_true": "any", "_is_all_true": "all"}


def piece_rule(
    operator: Operator, named: dict[str, Any], operands: Sequence[View], result: Tensor, run: Run
) -> PieceRule | None:
    """Return the rule for one result of a call, or None. A rule holds no meta tensor, so lifetimes stay true."""
    name = operator.short_name.removesuffix("_")
    shapes = [operand.layout.shape for operand in operands]
    if operator.is_random or operator.mutated not in ((), ("self",)):
        return None
    if name in _FILLS or name == "full":
        fill: Any = _FILLS.get(name, named.get("fill_value"))
        return lambda *_: torch.full((), fill, dtype=torch.float64 if isinstance(fill, float) else None, device="cpu")
    if name == "arange" and not is_inexact(result.dtype):
        start, step = named.get("start", 0), named.get("step", 1)
        return lambda box, *_: start + step * torch.arange(box[0].start, box[0].stop, device="cpu")
    if name == "isin" and isinstance(named.get("elements"), Tensor):
        return partial(_is_in, run)
    if name == "cat":
        return partial(_concatenated, named["dim"] % result.dim())
    if name in _REDUCTIONS and len(operands) == 1 and shapes[0] and (name == _REDUCTIONS[name] or "dim" not in named):
        dims = named.get("dim")
        axes = [dims] if isinstance(dims, int) else dims or range(len(shapes[0]))
        if dims != [] or name not in ("any", "all"):  # which then reduce nothing
            return partial(_reduced, _REDUCTIONS[name], {axis % len(shapes[0]) for axis in axes})
    if name in _ALONG_ONE_AXIS and result.dim():
        axis = named["dim"] % result.dim()
        others = {(*shape[:axis], *shape[axis + 1 :]) for shape in (*shapes, result.shape)}
        return partial(_along_axis, run, axis) if len(others) == 1 else None
    if operator.trait == "pointwise" or name in _UNTAGGED_POINTWISE:
        return partial(_pointwise, run, bool(operator.mutated))
    return None


def reduce(view: View, reduction: str) -> Tensor:
    """Apply `any`, `all`, `sum`, `amax` or `amin` to all of a known tensor, a piece at a time."""
    return _reduce_box(reduction, set(range(len(view.box))), view, view.box, {}).reshape(())


def _broadcast_piece(operand: View, box: Box, memo: PieceMemo) -> Tensor:
    shape = operand.layout.shape
    own_box = tuple(
        range(1) if size == 1 else indices for size, indices in zip(shape, box[len(box) - len(shape) :], strict=True)
    )
    return boxes.without_repeats([operand.piece(own_box, memo)])[0]


def _pointwise(run: Run, in_place: bool, box: Box, operands: Sequence[View], memo: PieceMemo) -> Tensor:
    pieces = [_broadcast_piece(operand, box, memo) for operand in operands]
    if in_place:  # the other operands may vary where the one that is written only repeated itself
        pieces[0] = torch.broadcast_tensors(*pieces)[0].clone(memory_format=torch.contiguous_format)
    return run(pieces)


def _is_in(run: Run, box: Box, operands: Sequence[View], memo: PieceMemo) -> Tensor:
    return run([_broadcast_piece(operands[0], box, memo), *(operand.evaluate() for operand in operands[1:])])


def _concatenated(axis: int, box: Box, operands: Sequence[View], memo: PieceMemo) -> Tensor:
    pieces, start = [], 0
    for operand in operands:
        length = operand.layout.shape[axis] if all(operand.layout.shape) else 0  # an empty one may have any shape
        overlap = range(max(box[axis].start - start, 0), min(box[axis].stop - start, length))
        if overlap:
            pieces.append(operand.piece(boxes.with_axis(box, axis, overlap), memo))
        start += length
    return pieces[0] if len(pieces) == 1 else torch.cat(boxes.without_repeats(pieces, axis), axis)


def _along_axis(run: Run, axis: int, box: Box, operands: Sequence[View], memo: PieceMemo) -> Tensor:
    """Compute whole lines along the axis, a few at a time, and keep the stretch of them that is wanted."""
    lines = [boxes.with_axis(box, axis, operand.box[axis]) for operand in operands]
    across = boxes.with_axis(box, axis, range(1))
    if any(map(boxes.is_large, lines)) and math.prod(boxes.shape_of(across)) > 1:
        split_axis, pieces = boxes.longest_axis(across), []
        for half in boxes.halves(box, split_axis):
            pieces.append(_along_axis(run, axis, half, operands, {}).expand(boxes.shape_of(half)))
        return torch.cat(pieces, split_axis)
    pieces = boxes.without_repeats([each.piece(line, memo) for each, line in zip(operands, lines, strict=True)], axis)
    result = run([piece.contiguous() for piece in pieces])
    return result.narrow(axis, box[axis].start, len(box[axis])).clone()


def _reduced(reduction: str, axes: set[int], box: Box, operands: Sequence[View], memo: PieceMemo) -> Tensor:
    (operand,) = operands
    keeps_axes = len(box) == len(operand.box)
    kept = iter(indices for axis, indices in enumerate(box) if not (keeps_axes and axis in axes))
    source_box = tuple(indices if axis in axes else next(kept) for axis, indices in enumerate(operand.box))
    result = _reduce_box(reduction, axes, operand, source_box, memo)
    return result if keeps_axes else result.squeeze(tuple(axes))


def _reduce_box(reduction: str, axes: set[int], view: View, box: Box, memo: PieceMemo) -> Tensor:
    """Reduce these axes of a box to length 1."""
    apply: Any = getattr(torch, reduction)
    shape = [1 if axis in axes else len(indices) for axis, indices in enumerate(box)]
    if boxes.is_large(box):
        axis = boxes.longest_axis(box)
        joined = torch.cat([_reduce_box(reduction, axes, view, half, {}) for half in boxes.halves(box, axis)], axis)
        result: Tensor = apply(joined, axis, keepdim=True) if axis in axes else joined
        return result
    (piece,) = boxes.without_repeats([view.piece(box, memo)])
    if reduction != "sum":
        result = apply(piece, tuple(axes), keepdim=True) if axes else piece
        return result.expand(shape)
    repeats = math.prod(len(box[axis]) for axis in axes if piece.shape[axis] == 1)
    dtype = torch.promote_types(piece.dtype, torch.float64 if is_inexact(piece.dtype) else torch.int64)
    return (piece.sum(tuple(axes), keepdim=True, dtype=dtype) * repeats).expand(shape)
