"""Replaces a library's functions for the rest of the process."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from dryfit._capture import torch_private


def around(run: Callable[..., Any], name: str, *owners: Any) -> None:
    """Send each call of a function or method through `run(real, ...)`, in every owner that exports it."""
    real = getattr(owners[0], name)

    @wraps(real)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return run(real, *args, **kwargs)

    for owner in owners:
        setattr(owner, name, replacement)


def unrecorded(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that runs ops only to learn their shapes."""
    with torch_private.unrecorded(), torch_private.without_function_modes(), torch_private.without_layers():
        return function(*args, **kwargs)


def after(notice: Callable[[Any], object], name: str, owner: type) -> None:
    """Call `notice` with the instance whenever a method has run."""

    def run(method: Callable[..., Any], instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = method(instance, *args, **kwargs)
        notice(instance)
        return result

    around(run, name, owner)
