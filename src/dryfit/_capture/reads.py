"""Runs the ops that need their operands' values, to return a number or to know their result's shape."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dryfit._capture import boxes
from dryfit._capture.assumptions import Assumed
from dryfit._capture.boxes import Box
from dryfit._capture.log import Log
from dryfit._capture.operators import describe
from dryfit._capture.piece_rules import reduce
from dryfit._capture.torch_private import OpOverload, tree_leaves, tree_map_only
from dryfit._capture.values import View, cell_of, define, define_constant, is_unknown, meta_like, view_of

aten = torch.ops.aten

MAX_GUESSES_PER_CALL = 100
_MAX_CHECKED_INDICES = 2**24  # relative positions grow as the square of the length, and would take hours


def read(log: Log, tensor: Tensor) -> Tensor:
    """Return the tensor's value on the CPU, or a stand-in if it is unknown, and log the assumptions behind it."""
    if not tensor.is_meta:
        return tensor
    view = view_of(tensor)
    if view is None:
        return log.stand_in_for(tensor)
    log.assume(*view.recipe.assumed)
    return view.evaluate().clone()


def _known(log: Log, tensor: Tensor) -> View:
    """Return a known tensor without computing it, and note what was assumed."""
    view = view_of(tensor, snapshot=False)
    assert view is not None
    log.assume(*view.recipe.assumed)
    return view


def _assumed_by(tensor: Tensor) -> frozenset[Assumed]:
    recipe = cell_of(tensor).recipe if tensor.is_meta else None
    return frozenset() if recipe is None else recipe.assumed


def _on_device(content: Tensor, assumed: frozenset[Assumed] | None) -> Tensor:
    """Return a meta tensor with a CPU result's layout. It also has its value, unless `assumed` is None."""
    tensor = meta_like(content)
    if assumed is not None:
        define_constant(tensor, content, assumed)
    return tensor


def run_on_host(log: Log, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    host_args, host_kwargs = tree_map_only(Tensor, lambda tensor: read(log, tensor), (args, kwargs))
    return op(*host_args, **host_kwargs)


def run_with_values(log: Log, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    rule = _RULES.get(describe(op).name)
    if rule is not None:
        return rule(log, *args, **kwargs)
    operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    assumed = None if any(map(is_unknown, operands)) else frozenset[Assumed]().union(*map(_assumed_by, operands))
    return tree_map_only(Tensor, lambda result: _on_device(result, assumed), run_on_host(log, op, args, kwargs))


def needs_values(op: OpOverload) -> bool:
    operator = describe(op)
    return operator.name in _RULES or (operator.reads_values and op is not aten.index.Tensor)


def _item(log: Log, tensor: Tensor) -> Any:
    answer = read(log, tensor).item()
    is_guess = is_unknown(tensor) or (Assumed.THRESHOLD in _assumed_by(tensor) and tensor.dtype == torch.bool)
    if is_guess and log.count_guess() > MAX_GUESSES_PER_CALL:
        log.assume(Assumed.LOOP)
        return type(answer)(not answer)
    return answer


def _selection(log: Log, mask: Tensor) -> tuple[View, int]:
    """Return a mask's content and how many elements it selects.

    A mask that the weights decide selects everything, which bounds the work from above.
    """
    assumed = _assumed_by(mask)
    if is_unknown(mask) or (Assumed.THRESHOLD in assumed and Assumed.ROUTING not in assumed):
        mask = torch.empty(mask.shape, dtype=torch.bool, device="meta")
        define_constant(mask, True, frozenset({Assumed.SELECTION}))
    view = _known(log, mask if mask.is_meta else mask.clone())
    return view, sum(_count_nonzero(view.piece(box, {})) for box in boxes.small_boxes(view.box))


def _count_nonzero(piece: Tensor) -> int:
    (distinct,) = boxes.without_repeats([piece])
    return int(distinct.count_nonzero()) * piece.numel() // max(distinct.numel(), 1)


def _nonzero(log: Log, mask: Tensor) -> Tensor:
    view, count = _selection(log, mask)
    if not view.is_large:
        return _on_device(view.evaluate().nonzero(), view.recipe.assumed)
    indices = torch.empty(mask.dim(), count, dtype=torch.int64, device="meta").t()  # torch's own layout
    define(indices, lambda operands: operands[0].nonzero(), [view], piece_rule=_nonzero_piece)
    return indices


def _nonzero_piece(box: Box, operands: Sequence[View], _: object) -> Tensor:
    """Count through the mask in order, and find the indices only where the wanted rows are."""
    (mask,), (rows, columns) = operands, box
    found, passed = [], 0
    for part in boxes.small_boxes(mask.box, in_order=True):
        piece = mask.piece(part, {})
        count = _count_nonzero(piece)
        if passed + count > rows.start:
            corner = torch.tensor([indices.start for indices in part], dtype=torch.int64, device="cpu")
            found.append(piece.nonzero()[max(rows.start - passed, 0) : rows.stop - passed] + corner)
        passed += count
        if passed >= rows.stop:
            break
    return torch.cat(found)[:, columns.start : columns.stop]


def _masked_select(log: Log, source: Tensor, mask: Tensor) -> Tensor:
    selection, count = _selection(log, mask.expand(torch.broadcast_shapes(source.shape, mask.shape)))
    selected = torch.empty(count, dtype=source.dtype, device="meta")
    if view := view_of(source):
        define(selected, lambda operands: operands[0].masked_select(operands[1]), [view, selection])
    return selected


def _comparison(op: Callable[..., bool]) -> Callable[..., bool]:
    def compare(log: Log, left: Tensor, right: Tensor, *rest: Any) -> bool:
        if is_unknown(left) or is_unknown(right):
            log.assume(Assumed.THRESHOLD)
            return False
        if left.shape != right.shape:
            return op(read(log, left), read(log, right), *rest)
        first, second = _known(log, left), _known(log, right)
        return all(op(first.piece(box, {}), second.piece(box, {}), *rest) for box in boxes.small_boxes(first.box))

    return compare


def _pack_padded_sequence(log: Log, padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    # Packing one feature is enough to check the lengths and to get the size of each step.
    probe = torch.empty(padded.shape[:2], device="cpu")
    rows, batch_sizes = aten._pack_padded_sequence(probe, read(log, lengths), batch_first)
    return padded.new_empty(len(rows), *padded.shape[2:]), batch_sizes


def _keep_every_box(log: Log, boxes: Tensor, *_: Any) -> Tensor:
    log.assume(Assumed.BOXES)
    return _on_device(torch.arange(boxes.shape[0], device="cpu"), frozenset({Assumed.BOXES}))


_RULES: dict[str, Callable[..., Any]] = {
    "aten._local_scalar_dense": _item,
    "aten.nonzero": _nonzero,
    "aten.masked_select": _masked_select,
    "aten.equal": _comparison(torch.equal),
    "aten.allclose": _comparison(torch.allclose),
    "aten._pack_padded_sequence": _pack_padded_sequence,
    "torchvision.nms": _keep_every_box,
}


def check_lookup(table: Tensor, indices: Tensor) -> None:
    """Raise for an embedding index that is out of range, which the meta kernel would accept.

    This catches a sequence that is longer than the model's context.
    """
    view = view_of(indices)
    if view is not None and not view.recipe.assumed and indices.numel():
        if indices.numel() > _MAX_CHECKED_INDICES:  # positions are highest at the end of each axis
            view = View(view.recipe, view.layout.narrowed(boxes.last_small_box(view.box)))
        highest = int(reduce(view, "amax") if view.is_large else view.evaluate().max())
        if highest >= table.shape[0]:
            raise IndexError(f"index {highest} is looked up in an embedding with only {table.shape[0]} rows")
