"""Finds and replaces tensors inside nested values: tuples, dicts, dataclasses and cache objects."""

import copy
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

PLAIN_TYPES = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size, FunctionType})
_CACHE_KEYS = ("past_key_values", "cache_params", "mems", "past_buckets_states")


def split_tensors(value: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Return a value's distinct tensors in order, as two lists: outside key-value caches, and inside them."""
    found: tuple[list[Tensor], list[Tensor]] = ([], [])
    _collect(value, False, found, set())
    return found


def tensors_outside_caches(value: Any) -> list[Tensor]:
    return split_tensors(value)[0]


def as_arguments(args: Any) -> tuple[Any, ...]:
    """Normalize `args` to a tuple. It may be None or a single input."""
    if isinstance(args, tuple | list) and not isinstance(args, PackedSequence):
        return tuple(args)
    return () if args is None else (args,)


def _collect(value: Any, in_cache: bool, found: tuple[list[Tensor], list[Tensor]], seen: set[int]) -> None:
    if type(value) in PLAIN_TYPES or id(value) in seen or isinstance(value, torch.nn.Module | type | ModuleType):
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        outside, inside = found
        (inside if in_cache else outside).append(value)
    elif isinstance(value, list | tuple | set):
        for item in value:
            _collect(item, in_cache, found, seen)
    else:
        in_cache = in_cache or type(value).__name__.endswith("Cache")
        for key, item in _fields(value).items():
            is_state = key == "state" and hasattr(value, "to_tuple")  # in transformers' outputs, not in a user's
            _collect(item, in_cache or key in _CACHE_KEYS or is_state, found, seen)


def _fields(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    return slots | getattr(value, "__dict__", {})


def plain_tensors(value: Any) -> list[Tensor]:
    """Return the tensors in nested tuples, lists and dicts only. It is fast enough for every module call."""
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    found: list[Tensor] = []
    for item in items:
        if type(item) is Tensor:
            found.append(item)
        elif type(item) not in PLAIN_TYPES:
            found += plain_tensors(item)
    return found


def packed_sequences(value: Any) -> list[PackedSequence]:
    """Return the PackedSequences in nested tuples, lists and dicts."""
    if isinstance(value, PackedSequence):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [packed for item in items for packed in packed_sequences(item)]


class _ReplaceOnCopy(TorchFunctionMode):
    def __init__(self, replace: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._replace = replace

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return self._replace(args[0]) if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})


def copy_with_tensors(value: Any, replace: Callable[[Tensor], Tensor], memo: dict[int, Any] | None = None) -> Any:
    """Deep-copy a value and replace each tensor. Objects that cannot be copied, such as locks, are shared."""
    kind, memo = type(value), {} if memo is None else memo
    if kind in PLAIN_TYPES:
        return value
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, Tensor):
        memo[id(value)] = replace(value)
    elif kind is PackedSequence:  # its batch sizes stay on the host, wherever its data is
        rows, order, inverse = copy_with_tensors((value.data, *value[2:]), replace, memo)
        return PackedSequence(rows, value.batch_sizes, order, inverse)
    elif kind is tuple:
        return tuple(copy_with_tensors(item, replace, memo) for item in value)
    elif kind is list:
        memo[id(value)] = []
        memo[id(value)].extend(copy_with_tensors(item, replace, memo) for item in value)
    elif kind is dict:
        memo[id(value)] = {}
        memo[id(value)].update({key: copy_with_tensors(item, replace, memo) for key, item in value.items()})
    else:
        try:
            with _ReplaceOnCopy(replace):
                return copy.deepcopy(value, memo)
        except (TypeError, RuntimeError, copy.Error):
            memo[id(value)] = value
    return memo[id(value)]
