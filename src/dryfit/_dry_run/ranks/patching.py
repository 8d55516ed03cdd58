"""Replaces a library's functions for the rest of the process."""

from collections.abc import Callable
from functools import wraps
from typing import Any


def around(run: Callable[..., Any], name: str, *owners: Any) -> None:
    """Send each call of a function or method through `run(real, ...)`, in every owner that exports it."""
    real = getattr(owners[0], name)

    @wraps(real)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return run(real, *args, **kwargs)

    for owner in owners:
        setattr(owner, name, replacement)


def after(notice: Callable[[Any], object], name: str, owner: type) -> None:
    """Call `notice` with the instance whenever a method has run."""

    def run(method: Callable[..., Any], instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = method(instance, *args, **kwargs)
        notice(instance)
        return result

    around(run, name, owner)
