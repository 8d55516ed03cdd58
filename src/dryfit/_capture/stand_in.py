"""Temporarily replaces a model's tensors with meta tensors, and restores them afterwards."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dryfit._base.errors import ModelError
from dryfit._capture import torch_private
from dryfit._capture.assumptions import Assumed
from dryfit._capture.boxes import Box
from dryfit._capture.diffusion.support import trained_part
from dryfit._capture.live_bitsandbytes import is_of_bitsandbytes
from dryfit._capture.nested import PLAIN_TYPES, copy_with_tensors
from dryfit._capture.shape_rules import channels_last_format
from dryfit._capture.source import Source
from dryfit._capture.values import PieceMemo, View, define, define_constant, is_inexact, view_of
from dryfit._workload.precision import DTYPES, Precision

_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def main_dtype(model: nn.Module) -> torch.dtype:
    """Return the floating-point dtype that most of the weights have."""
    sizes: Counter[torch.dtype] = Counter()
    for parameter in model.parameters():
        if isinstance(parameter, nn.UninitializedParameter):
            raise ModelError("The model has lazy layers that have no shape yet. Call it once, then pass it again.")
        if parameter.is_floating_point() and parameter.element_size() > 1 and not is_of_bitsandbytes(parameter):
            sizes[parameter.dtype] += parameter.numel()
    return max(sizes, key=sizes.__getitem__, default=torch.float32)


def weight_dtypes(model: nn.Module, precision: Precision | None) -> tuple[torch.dtype, torch.dtype | None]:
    """Return the weights' dtype under a precision, and the dtype to cast them to or None.

    There is no cast if most have it already, so that a model that mixes dtypes on purpose keeps them.
    """
    own = main_dtype(trained_part(model))
    dtype = getattr(torch, DTYPES[precision].parameter) if precision else own
    return dtype, None if dtype == own else dtype


def parameter_like(original: nn.Parameter, content: Tensor) -> nn.Parameter:
    """Wrap `content` as a parameter with the original's `requires_grad` and custom attributes."""
    parameter = nn.Parameter(content, requires_grad=original.requires_grad)
    vars(parameter).update(vars(original))
    return parameter


class Cast(NamedTuple):
    """The dtype that floating-point tensors are given, if any, and the ids of those that are in fp32 instead."""

    dtype: torch.dtype | None = None
    kept_in_fp32: Container[int] = ()

    @classmethod
    def of(cls, source: Source, dtype: torch.dtype | None) -> "Cast":
        return cls(dtype, source.kept_in_fp32(dtype) if dtype and dtype.itemsize == 2 else ())

    def dtype_of(self, tensor: Tensor) -> torch.dtype:
        if self.dtype is None or not tensor.is_floating_point():
            return tensor.dtype
        return torch.float32 if id(tensor) in self.kept_in_fp32 else self.dtype


class MetaTwins:
    """A callable that makes a tensor's meta counterpart, in the workload's dtype and layout."""

    def __init__(self, cast: Cast, channels_last: bool) -> None:
        self._cast = cast
        self._channels_last = channels_last

    def __call__(self, tensor: Tensor) -> Tensor:
        dtype = self._cast.dtype_of(tensor)
        shape = tuple(tensor.shape)
        if self._channels_last and tensor.dim() in (4, 5):
            twin = torch.empty(shape, dtype=dtype, device="meta", memory_format=channels_last_format(tensor))
        elif tensor.is_contiguous():
            twin = torch.empty(shape, dtype=dtype, device="meta")
        else:
            twin = torch.empty_like(tensor, dtype=dtype, device="meta")
        if isinstance(tensor, nn.Parameter):
            # Weights stay unknown even when they are real, so that real and meta models give one answer.
            return parameter_like(tensor, twin)
        if view := view_of(tensor, snapshot=False):
            define(twin, lambda operands: operands[0], [view], piece_rule=_same_piece if view.is_large else None)
        elif not is_inexact(dtype):
            define_constant(twin, 1, frozenset({Assumed.META_INPUT}))
        return twin.requires_grad_(tensor.requires_grad)


def _same_piece(box: Box, operands: Sequence[View], memo: PieceMemo) -> Tensor:
    return operands[0].piece(box, memo)


@contextmanager
def standing_in(model: nn.Module, twins: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Give each module a temporary copy of its attributes, with every tensor replaced by `twins(tensor)`.

    The modules themselves are not copied: a closure or hook that refers to one must reach the meta weights too.
    """
    originals = [(module, vars(module)) for module in model.modules()]
    if any(isinstance(module, torch.jit.ScriptModule) for module, _ in originals):
        raise ModelError("A TorchScript module cannot be traced. Pass the nn.Module that it was made from.")
    memo: dict[int, Any] = {id(module): module for module, _ in originals}
    for module, _ in originals:
        for table in torch_private.own_tables(module)[:2]:
            for tensor in table.values():
                copy_with_tensors(tensor, twins, memo)
    stand_ins = []
    for module, attributes in originals:
        copies = {
            name: value if type(value) in PLAIN_TYPES else _copy_attribute(name, value, twins, memo)
            for name, value in attributes.items()
        }
        copies.pop("_compiled_call_impl", None)  # trace the eager model
        stand_ins.append((module, copies))
    with swapped_in(stand_ins):
        yield


def snapshot(model: nn.Module) -> Callable[[], AbstractContextManager[None]]:
    """Return a context manager factory that restores the modules' present attributes. Call it inside `standing_in`."""
    return partial(swapped_in, [(module, vars(module)) for module in model.modules()])


@contextmanager
def swapped_in(stand_ins: list[tuple[nn.Module, dict[str, Any]]]) -> Iterator[None]:
    """Give each module these attributes for the length of the block."""
    originals = [(module, vars(module)) for module, _ in stand_ins]
    try:
        for module, attributes in stand_ins:
            object.__setattr__(module, "__dict__", attributes)
        yield
    finally:
        for module, attributes in originals:
            object.__setattr__(module, "__dict__", attributes)


def _copy_attribute(name: str, value: Any, twins: Callable[[Tensor], Tensor], memo: dict[int, Any]) -> Any:
    if name in ("_parameters", "_buffers"):
        return {key: None if tensor is None else memo[id(tensor)] for key, tensor in value.items()}
    if name not in _MODULE_INTERNALS:
        return copy_with_tensors(value, twins, memo)
    return value.copy() if value else type(value)()  # most are empty tables of hooks, whose `copy` is slow
