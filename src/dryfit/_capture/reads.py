"""Ops that need their operands' values: to return a number, or to know the shape of their result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dryfit._capture.assumptions import Assumed
from dryfit._capture.log import Log
from dryfit._capture.operators import describe
from dryfit._capture.torch_private import OpOverload, tree_leaves, tree_map_only
from dryfit._capture.values import cell_of, define, is_unknown, meta_like, view_of

aten = torch.ops.aten

MAX_GUESSES_PER_CALL = 100


def read(log: Log, tensor: Tensor) -> Tensor:
    """The tensor's content on the CPU, with ones for what is unknown. Notes what was assumed."""
    if not tensor.is_meta:
        return tensor
    view = view_of(tensor)
    if view is None:
        log.assume(Assumed.NUMBER)
        return torch.ones(tensor.shape, dtype=tensor.dtype, device="cpu")
    log.assume(*view.value.assumed)
    return view.evaluate().clone()


def _assumed_by(tensor: Tensor) -> frozenset[Assumed]:
    value = cell_of(tensor).value if tensor.is_meta else None
    return frozenset() if value is None else value.assumed


def _on_device(content: Tensor, assumed: frozenset[Assumed] | None) -> Tensor:
    """A meta tensor shaped like a CPU result. It holds that result unless `assumed` is None."""
    tensor = meta_like(content)
    if assumed is not None:
        define(tensor, lambda _: content, assumed=assumed)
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


def _selection(log: Log, mask: Tensor) -> tuple[Tensor, frozenset[Assumed]]:
    """A mask's content. One that the weights decide selects everything, which bounds the work from above."""
    assumed = _assumed_by(mask)
    if is_unknown(mask) or (Assumed.THRESHOLD in assumed and Assumed.ROUTING not in assumed):
        log.assume(Assumed.SELECTION)
        return torch.ones(mask.shape, dtype=torch.bool, device="cpu"), frozenset({Assumed.SELECTION})
    return read(log, mask), assumed


def _nonzero(log: Log, mask: Tensor) -> Tensor:
    content, assumed = _selection(log, mask)
    return _on_device(content.nonzero(), assumed)


def _masked_select(log: Log, source: Tensor, mask: Tensor) -> Tensor:
    content, assumed = _selection(log, mask)
    content = content.expand(torch.broadcast_shapes(source.shape, mask.shape))
    selected = torch.empty(int(content.sum()), dtype=source.dtype, device="meta")
    if view := view_of(source):
        define(selected, lambda operands: operands[0].masked_select(content), [view], assumed)
    return selected


def _comparison(op: Callable[..., bool]) -> Callable[..., bool]:
    def compare(log: Log, left: Tensor, right: Tensor, *rest: Any) -> bool:
        if is_unknown(left) or is_unknown(right):
            log.assume(Assumed.THRESHOLD)
            return False
        return op(read(log, left), read(log, right), *rest)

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
    """A meta embedding accepts any index, so a sequence longer than the model's context would pass in silence."""
    view = view_of(indices)
    if view is not None and not view.value.assumed and indices.numel():
        highest = int(view.evaluate().max())
        if highest >= table.shape[0]:
            raise IndexError(f"index {highest} is looked up in an embedding with only {table.shape[0]} rows")
