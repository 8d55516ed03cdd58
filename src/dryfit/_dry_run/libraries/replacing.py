"""Replaces a library's function for the rest of the process."""

import sys
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any


def replace(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Send the calls of a module's function or a class's method to `around(real, *args, **kwargs)`.

    Modules that have already imported the function get the replacement too.
    """
    real = getattr(owner, name)

    @wraps(real, updated=() if isinstance(real, type) else ("__dict__",))
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return around(real, *args, **kwargs)

    setattr(owner, name, staticmethod(replacement) if isinstance(vars(owner).get(name), staticmethod) else replacement)
    for module in list(sys.modules.values()) if isinstance(owner, ModuleType) else ():
        known = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        if id(real) in map(id, known.values()):
            known.update({alias: replacement for alias, value in known.items() if value is real})
