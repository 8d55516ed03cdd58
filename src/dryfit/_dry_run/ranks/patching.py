"""Two ways to wrap a library's function."""

from collections.abc import Callable
from typing import Any

from dryfit._capture import torch_private
from dryfit._dry_run.libraries.replacing import replace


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

    replace(owner, name, run)
