"""Tells a process that is a rank from one that only loads data, by the code that it would run."""

import inspect
from collections.abc import Iterator
from functools import partial
from types import CodeType, ModuleType
from typing import Any

from dryfit._capture.askers import is_users_file

_JOINING = {"init_process_group", "init_device_mesh"}


def joins_a_group(target: Any) -> bool:
    return not _JOINING.isdisjoint(_names_used_by(target, set()))


def _names_used_by(value: Any, seen: set[int]) -> Iterator[str]:
    """Yield the names in a function or class of the user's, and in all of the user's code that those name."""
    if id(value) in seen:
        return
    seen.add(id(value))
    reached: list[Any] = []
    if isinstance(value, type):
        reached += [*vars(value).values(), *value.__bases__]
    elif inspect.ismethod(value):
        reached.append(type(value.__self__))
    elif inspect.isfunction(value) and is_users_file(value.__code__.co_filename):
        names = set(_names_in(value.__code__))
        yield from names
        reached += (value.__globals__[name] for name in names & value.__globals__.keys())
        modules = [each for each in reached if isinstance(each, ModuleType)]
        reached += (vars(module)[name] for module in modules for name in names & vars(module).keys())
    if callable(value):
        reached.append(value.func if isinstance(value, partial) else inspect.getattr_static(value, "__wrapped__", None))
    for each in reached:
        yield from _names_used_by(each, seen)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
