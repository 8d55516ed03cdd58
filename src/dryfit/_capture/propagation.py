"""Propagates lazy values through an op, and assumes a result where unknown values decide a branch or an index."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from dryfit._capture import boxes
from dryfit._capture.assumptions import CHOOSERS, HIGH_DRAW, Assumed, assumed_truth, even_choice
from dryfit._capture.boxes import TensorLayout
from dryfit._capture.operators import Operator, by_name, describe, tensors_of
from dryfit._capture.piece_rules import piece_rule
from dryfit._capture.torch_private import OpOverload, tree_map_only
from dryfit._capture.values import (
    PieceRule,
    Piecewise,
    Recipe,
    cell_of,
    define,
    define_constant,
    is_inexact,
    is_unknown,
    recipe_depth,
    view_of,
)

# A recipe takes about 4 KB for each op, so a longer chain that was never read is given up as unknown.
MAX_RECIPE_DEPTH = 100_000

_FILLS = {
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"), 0),
    **dict.fromkeys(("zeros_like", "new_zeros"), 0),
    **dict.fromkeys(("ones_like", "new_ones"), 1),
}
_NAMED_FILLS = ("full_like", "new_full")
_OVERWRITES = ("zero_", "fill_", "copy_")
_CLAMPS = ("clamp", "clamp_", "clamp_min", "clamp_min_")
# With an unknown operand, any other op that makes floats just makes unknown ones.
_MAY_DEFINE_FLOATS = frozenset((*_FILLS, *_NAMED_FILLS, *_CLAMPS, "topk"))


class _Operand:
    """A placeholder for a tensor in a deferred call, so that the call keeps no meta tensor alive."""

    def __init__(self, position: int) -> None:
        self.position = position


def can_skip(operator: Operator, outputs: Sequence[torch.Tensor]) -> bool:
    """Return whether the call needs no propagation when one of its operands is unknown."""
    makes_only_floats = all(is_inexact(output.dtype) for output in outputs)
    return makes_only_floats and not operator.mutated and operator.short_name not in _MAY_DEFINE_FLOATS


def propagate(
    op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[torch.Tensor], result: Any
) -> None:
    """Give the outputs of a recorded call their lazy values, where those are known or assumed."""
    operator, named = describe(op), by_name(op, args, kwargs)
    name = operator.short_name
    operand_cells = {id(cell_of(tensor)) for tensor in inputs if tensor.is_meta}
    created = [
        (index, tensor)
        for index, tensor in enumerate(tensors_of(result))
        if tensor.is_meta and id(cell_of(tensor)) not in operand_cells
    ]
    mutated = [tensor for argument in operator.mutated for tensor in tensors_of(named.get(argument))]

    if name in _FILLS or name in _NAMED_FILLS:
        fill = _FILLS.get(name, named.get("fill_value"))
        for _, tensor in created:
            define_constant(tensor, fill)
        return
    if name == "rand" and result.numel() == 1:
        define_constant(result, HIGH_DRAW, frozenset({Assumed.KEEP_LAYERS}))
        return
    if name in _OVERWRITES and inputs[0].nbytes == inputs[0].untyped_storage().nbytes():
        define_constant(inputs[0], 0)  # what it held no longer matters

    unknown = [is_unknown(tensor) for tensor in inputs]
    if not any(unknown) and all(recipe_depth(tensor) < MAX_RECIPE_DEPTH for tensor in inputs):
        _defer(op, args, kwargs, inputs, created, mutated)
        return
    for tensor in mutated:
        cell_of(tensor).recipe = None
    if name in _CLAMPS and isinstance(named.get("min"), int | float):
        cell_of(result).floor = named["min"]
    for _, tensor in created:
        _assume(name, named, inputs[0], tensor, unknown_is_first=unknown[0])


def _deferred(argument: Any, positions: dict[int, int]) -> Any:
    """Replace an op argument's tensors with placeholders, and its device with the CPU. pytree would be slower."""
    if isinstance(argument, torch.Tensor):
        return _Operand(positions[id(argument)])
    if type(argument) in (list, tuple):
        return type(argument)([_deferred(item, positions) for item in argument])
    return torch.device("cpu") if isinstance(argument, torch.device) else argument


def _defer(
    op: OpOverload,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    inputs: list[torch.Tensor],
    created: list[tuple[int, torch.Tensor]],
    mutated: list[torch.Tensor],
) -> None:
    """Give the op's outputs recipes that run it on the CPU. They hold no meta tensor, so lifetimes stay true."""
    positions = {id(tensor): position for position, tensor in enumerate(inputs)}
    call = _deferred(args, positions), {name: _deferred(value, positions) for name, value in kwargs.items()}
    operands = [view for tensor in inputs if (view := view_of(tensor))]
    assumed = frozenset({Assumed.RANDOM} if describe(op).is_random else ())
    written = [positions[id(tensor)] for tensor in mutated]

    def run(evaluated: list[torch.Tensor]) -> tuple[Any, list[torch.Tensor]]:
        evaluated = list(evaluated)
        for position in written:
            evaluated[position] = TensorLayout.of(evaluated[position]).over(
                evaluated[position].untyped_storage().clone()
            )
        cpu_args, cpu_kwargs = tree_map_only(_Operand, lambda operand: evaluated[operand.position], call)
        return op(*cpu_args, **cpu_kwargs), evaluated

    def new_output(index: int, evaluated: list[torch.Tensor]) -> torch.Tensor:
        return tensors_of(run(evaluated)[0])[index]

    def written_operand(position: int, evaluated: list[torch.Tensor]) -> torch.Tensor:
        return run(evaluated)[1][position]

    def written_storage(position: int, evaluated: list[torch.Tensor]) -> torch.UntypedStorage:
        return written_operand(position, evaluated).untyped_storage()

    def rule_for(tensor: torch.Tensor, compute: Callable[[list[torch.Tensor]], torch.Tensor]) -> PieceRule | None:
        if max(each.numel() for each in (tensor, *inputs)) <= boxes.MAX_PIECE_ELEMENTS:
            return None
        return piece_rule(describe(op), by_name(op, args, kwargs), operands, tensor, compute)

    for index, tensor in created:
        compute = partial(new_output, index)
        define(tensor, compute, operands, assumed, rule_for(tensor, compute))
    for position, tensor in zip(written, mutated, strict=True):
        piecewise = Piecewise.of(tensor, rule_for(tensor, partial(written_operand, position)))
        cell_of(tensor).recipe = Recipe(partial(written_storage, position), operands, assumed, piecewise, in_place=True)


def _assume(
    name: str, named: dict[str, Any], source: torch.Tensor, output: torch.Tensor, *, unknown_is_first: bool
) -> None:
    """Give an output that depends on unknown values its assumed value, if it has one."""
    shape = tuple(output.shape)
    if name == "topk" and is_inexact(output.dtype):
        # Gates that are scattered into zeros must still tell the chosen experts from the rest.
        gate = 1 / max(named["k"], 1)
        define_constant(output, gate, frozenset({Assumed.ROUTING}))
    elif is_inexact(output.dtype):
        return
    elif output.dtype == torch.bool:
        is_nan_test = named.get("other") is source and name in ("eq", "ne")
        answer, assumed = (name == "eq", Assumed.FINITE) if is_nan_test else assumed_truth(name, unknown_is_first)
        define_constant(output, answer, frozenset({assumed}))
    elif name in CHOOSERS:
        axis = named.get("dim", -1)
        options = source.numel() if axis is None or not source.dim() else source.shape[axis]
        picks_along = axis if output.dim() == source.dim() else None
        guessed = frozenset({Assumed.ROUTING} if options > 1 else ())
        choice = partial(even_choice, shape, picks_along, options)
        define(output, lambda _: choice(boxes.whole(shape)), (), guessed, lambda box, *_: choice(box))
    else:
        lowest = int(cell_of(source).floor) if source.is_meta else 0
        define_constant(output, lowest, frozenset({Assumed.INDEX}))
