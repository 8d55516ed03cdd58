"""Reads an operator's schema, and converts a call of it to a trace's Kernel."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from dryfit._capture import torch_private
from dryfit._capture.torch_private import OpOverload
from dryfit._ir.trace import Kernel, TensorSpec, Trait

_UNDECLARED_VIEWS = ("aten._unsafe_view", "aten.unsafe_split", "aten.unsafe_split_with_sizes")


class Operator(NamedTuple):
    """The facts about an operator that come from its schema and tags."""

    name: str
    short_name: str
    trait: Trait
    mutated: tuple[str, ...]
    is_random: bool
    is_composite: bool
    changes_layout: bool  # of an operand: resize_, t_, out= and the like
    reads_values: bool  # to decide its result or its result's shape


@cache
def describe(op: OpOverload) -> Operator:
    schema, tags = torch_private.schema_of(op), op.tags
    written = [argument for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write]
    trait: Trait = "other"
    name = torch_private.op_name(op)
    if op.is_view or torch.Tag.inplace_view in tags or name in _UNDECLARED_VIEWS:
        trait = "view"
    elif torch.Tag.pointwise in tags:
        trait = "pointwise"
    elif torch.Tag.reduction in tags:
        trait = "reduction"
    return Operator(
        name=name,
        short_name=name.partition(".")[2],
        trait=trait,
        mutated=tuple(argument.name for argument in written),
        is_random=torch.Tag.nondeterministic_seeded in tags,
        is_composite=torch_private.is_composite(op),
        changes_layout=torch.Tag.inplace_view in tags or any(argument.is_out for argument in written),
        reads_values=torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags,
    )


def by_name(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by their schema names, with defaults. Tensors keep the order of the call."""
    arguments = torch_private.schema_of(op).arguments
    named = {argument.name: value for argument, value in zip(arguments, args, strict=False)} | kwargs
    for argument in arguments:
        if argument.name not in named and argument.has_default_value():
            named[argument.name] = argument.default_value
    return named


def tensors_of(value: Any) -> list[torch.Tensor]:
    """Return the tensors in an operator's argument or result."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_of(item)]
    return []


def fingerprint(values: Iterable[Any], tensors: list[torch.Tensor]) -> tuple[Any, ...]:
    """Return a cache key of everything but values that decides an op's output layouts.

    The tensors among `values` are appended to `tensors`.
    """
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is int:
            parts.append(value)
        elif isinstance(value, torch.Tensor):
            tensors.append(value)
            parts.append((value.shape, value.stride(), value.dtype, value.requires_grad, value.is_meta))
        elif kind is list or kind is tuple:
            parts.append(fingerprint(value, tensors))
        else:
            parts.append((kind, value))  # 1.0 and True equal 1, yet promote differently
    return tuple(parts)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def spec_of(tensor: torch.Tensor) -> TensorSpec:
    return TensorSpec(tuple(tensor.shape), tensor.stride(), dtype_name(tensor.dtype), tensor.requires_grad)


def kernel_of(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Kernel:
    operator, named = describe(op), by_name(op, args, kwargs)
    operands = [(name, tensor) for name, value in named.items() for tensor in tensors_of(value)]
    return Kernel(
        name=operator.name,
        inputs=tuple(spec_of(tensor) for _, tensor in operands),
        input_names=tuple(name for name, _ in operands),
        outputs=tuple(spec_of(tensor)._replace(requires_grad=False) for tensor in tensors_of(result)),
        arguments={name: _plain(value) for name, value in named.items() if value is not None and not tensors_of(value)},
        trait=operator.trait,
    )


def _plain(value: Any) -> Any:
    """Convert a scalar argument to a JSON value."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, torch.Generator):
        return "generator"
    return str(value).removeprefix("torch.")
