"""Replaces a library's function for the rest of the process."""

import sys
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any


def replace(owner: Any, name: str, around: Callable[..., Any], alias: str | None = None) -> None:
    """Send the calls of a module's function or a class's method to `around(real, *args, **kwargs)`.

    Modules that have already imported the function, by its name or as `alias`, get the replacement too.
    """
    real = getattr(owner, name)

    @wraps(real, updated=() if isinstance(real, type) else ("__dict__",))
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return around(real, *args, **kwargs)

    setattr(owner, name, staticmethod(replacement) if isinstance(vars(owner).get(name), staticmethod) else replacement)
    for module in list(sys.modules.values()) if isinstance(owner, ModuleType) else ():
        for known_as in (name, alias or name) if type(module) is ModuleType else ():
            if vars(module).get(known_as) is real:
                vars(module)[known_as] = replacement
