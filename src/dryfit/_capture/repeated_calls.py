"""Writes a repeated torch call's ops to the log without running them, since each op's dispatch to Python is slow.

This holds only where the ops follow from the arguments' layouts: for the listed functions, without gradients or
autocast, and with a result whose values are unknown.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dryfit._capture import torch_private
from dryfit._capture.log import Log, OpPattern
from dryfit._capture.values import Cell, cell_of, existing_cell

_METHODS = """
    add sub mul div neg pow rsqrt sqrt tanh sigmoid mean sum matmul view reshape transpose permute expand unsqueeze
    squeeze flatten
"""
REPEATABLE = frozenset(
    (
        *(getattr(owner, name) for owner in (Tensor, torch) for name in _METHODS.split() if hasattr(owner, name)),
        *(Tensor.__getitem__, Tensor.to, torch.cat, torch.addmm, torch.bmm, functional.scaled_dot_product_attention),
        *(functional.linear, functional.silu, functional.gelu, functional.relu, functional.layer_norm),
    )
)

_META = torch.device("meta")
_SCALAR_TYPES = (bool, float, str, type(None), type(...), torch.dtype)
_SEQUENCE_TYPES = (tuple, list, torch.Size)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class _NotRepeatable(Exception):
    """An argument may do more than its layout says."""


class _Call(NamedTuple):
    """What a call did. Its storages are numbered from 0: the operands', and then those that it allocated."""

    ops: list[OpPattern]
    allocated_bytes: list[int]
    result: int
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    view_offset: int | None  # from the first argument, if the result is a view of it


def _attention_settings() -> tuple[bool, ...]:
    """Return torch's switches that decide which kernels attention runs."""
    cuda = torch.backends.cuda
    fused = cuda.cudnn_sdp_enabled(), cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled()
    return *fused, cuda.math_sdp_enabled(), cuda.fp16_bf16_reduction_math_sdp_allowed()


class RepeatedCalls:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._calls: dict[Any, _Call | None] = {}

    def run(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a function of REPEATABLE, or repeat what it did for the same layouts. Gradients must be off."""
        if not (args and torch_private.is_dispatch_plain()):
            return func(*args, **kwargs)
        cells: list[Cell] = []
        try:
            key: Any = (func, self._key(args, cells), self._key(kwargs.items(), cells) if kwargs else ())
        except _NotRepeatable:
            return func(*args, **kwargs)
        if func is functional.scaled_dot_product_attention:
            key = (key, _attention_settings())
        operands = [cell.storage for cell in cells]
        if call := self._calls.get(key):
            return self._repeat(call, args[0], operands)
        first_op, first_storage = len(self._log.ops), len(self._log.storage_bytes)
        result = func(*args, **kwargs)
        is_unambiguous = len(set(operands)) == len(operands)
        if key not in self._calls and is_unambiguous and any(cell.recipe is None for cell in cells):
            self._calls[key] = self._learn(args[0], operands, first_op, first_storage, result)
        return result

    def _key(self, values: Iterable[Any], cells: list[Cell]) -> tuple[Any, ...]:
        """Return all that decides a call's ops, and append its tensors' cells to `cells`."""
        parts: list[Any] = []
        for value in values:
            kind = type(value)
            if kind is Tensor or kind is torch.nn.Parameter:
                is_plain = value.is_meta and value.dtype in _FLOATS and value.layout is torch.strided
                cell = existing_cell(value) if is_plain and not (value.is_nested or value.is_neg()) else None
                if cell is None or cell.owner is not self._log:
                    raise _NotRepeatable
                cells.append(cell)
                parts.append((value.shape, value.stride(), value.dtype, value.requires_grad, cell.recipe is None))
            elif kind is int:
                parts.append(value)
            elif kind in _SEQUENCE_TYPES:
                parts.append((kind, self._key(value, cells)))
            elif kind in _SCALAR_TYPES:
                parts.append((kind, value))  # 1.0 and True equal 1
            elif kind is slice:
                parts.append((kind, self._key((value.start, value.stop, value.step), cells)))
            else:
                raise _NotRepeatable
        return tuple(parts)

    def _learn(self, first: Any, operands: list[int], first_op: int, first_storage: int, result: Any) -> _Call | None:
        """Describe the call that has just run, or return None if it did more than make its result."""
        if type(result) is not Tensor or not result.is_meta or result.dtype not in _FLOATS:
            return None
        ops, allocated_bytes = self._log.ops[first_op:], self._log.storage_bytes[first_storage:]
        storages = [*operands, *range(first_storage, len(self._log.storage_bytes))]
        numbers = {storage: number for number, storage in enumerate(storages)}
        used = {storage for op in ops for storage in (*op.reads, *op.writes, *op.frees)}
        cell = cell_of(result)
        if cell.recipe is not None or not numbers.keys() >= {cell.storage, *used}:
            return None
        view_offset = None
        if isinstance(first, Tensor) and cell is cell_of(first):
            is_repeatable = not allocated_bytes and all(op.kernel.trait == "view" for op in ops)
            is_repeatable &= result.dtype == first.dtype
            view_offset = int(result.storage_offset() - first.storage_offset())
        else:
            kept = set(storages[len(operands) :]).difference(*(op.frees for op in ops))
            is_dense = result.nbytes == result.untyped_storage().nbytes() and not result.storage_offset()
            is_repeatable = is_dense and kept == {cell.storage} and not result.requires_grad
        patterns = [
            OpPattern(
                op.kernel, *([numbers[each] for each in some] for some in (op.reads, op.writes, op.allocates, op.frees))
            )
            for op in ops
        ]
        layout = (result.shape, result.stride(), result.dtype, view_offset)
        return _Call(patterns, allocated_bytes, numbers[cell.storage], *layout) if is_repeatable and ops else None

    def _repeat(self, call: _Call, first: Any, operands: list[int]) -> Any:
        storages = self._log.repeat(call.ops, operands, call.allocated_bytes)
        with torch_private.without_dispatch_modes():
            if call.view_offset is not None:
                return first.as_strided(call.shape, call.strides, first.storage_offset() + call.view_offset)
            result = torch.empty_strided(call.shape, call.strides, dtype=call.dtype, device=_META)
        cell = cell_of(result)
        cell.owner, cell.storage = self._log, storages[call.result]
        return result
