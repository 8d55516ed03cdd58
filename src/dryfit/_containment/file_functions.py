"""Replaces Python's own file functions with those of the scratch layer."""

import importlib._bootstrap_external as import_system
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, update_wrapper
from types import SimpleNamespace
from typing import Any

from dryfit._containment.operations import Operations
from dryfit._containment.real import real

_PLAIN = "open stat lstat access readlink listdir scandir getcwd getcwdb chdir mkdir symlink link unlink rmdir rename"
_TWO_PATHS = ("rename", "replace", "link", "symlink")
_INSTALLED = (os.path.dirname(os.__file__) + "/", os.path.dirname(os.path.dirname(__file__)) + "/")
_layer_is_off = ContextVar("layer_is_off", default=False)


@contextmanager
def real_files() -> Iterator[None]:
    """Let this thread read and write the real files."""
    token = _layer_is_off.set(True)
    try:
        yield
    finally:
        _layer_is_off.reset(token)


def layer_is_off() -> bool:
    return _layer_is_off.get()


class _Replacement:
    """Acts as the built-in function that it replaces: it pickles by name, and binds to no class that holds it."""

    __name__: str

    def __init__(self, original: Any, layered: Callable[..., Any]) -> None:
        update_wrapper(self, original)
        self._original, self._layered = original, layered

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if _layer_is_off.get():
            return self._original(*arguments, **named)
        try:
            return self._layered(*arguments, **named)
        except OSError as error:
            if error.errno and arguments:  # the script knows only its own paths
                paths = [os.fspath(path) if isinstance(path, os.PathLike) else path for path in arguments[:2]]
                error.filename = paths[0]
                if self.__name__ in _TWO_PATHS:
                    error.filename2 = paths[-1]
            raise error.with_traceback(None) from None

    def __reduce__(self) -> str:
        return self.__name__


def _os_functions(operations: Operations) -> dict[str, Callable[..., Any]]:
    change = operations.change_metadata
    functions: dict[str, Callable[..., Any]] = {name: getattr(operations, name) for name in _PLAIN.split()}
    functions |= {"remove": operations.unlink, "replace": operations.rename, "truncate": operations.truncate}
    functions |= {"fchdir": operations.chdir, "fchmod": partial(change, "chmod"), "fchown": partial(change, "chown")}
    functions |= {f"l{name}": partial(change, name, follow_symlinks=False) for name in ("chmod", "chown", "chflags")}
    functions |= {name: partial(operations.make_special, name) for name in ("mkfifo", "mknod")}
    for name in ("chmod", "chown", "chflags", "utime", "setxattr", "removexattr"):
        functions[name] = partial(change, name)
    for name in ("statvfs", "pathconf", "getxattr", "listxattr"):
        functions[name] = partial(operations.read_metadata, name)
    return {name: function for name, function in functions.items() if hasattr(real, name)}


def _opener(path: Any, flags: int) -> int:
    return os.open(path, flags, 0o666)


def _open_file(
    file: Any,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Any = None,
) -> Any:
    return real.open_file(file, mode, buffering, encoding, errors, newline, closefd, opener or _opener)


class _AnyRawFile(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, real.FileIO) if cls is FileIO else super().__instancecheck__(instance)


class FileIO(io.FileIO, metaclass=_AnyRawFile):  # type: ignore[metaclass]
    def __init__(self, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None) -> None:
        super().__init__(file, mode, closefd, opener or _opener)


def _unless_installed(original: Any, layered: Any) -> Any:
    """Let imports of installed packages pass the layer, which keeps them quick and keeps their bytecode."""

    def call(path: Any, *arguments: Any) -> Any:
        is_installed = isinstance(path, str) and (path.startswith(_INSTALLED) or "-packages/" in path)
        return (original if is_installed else layered)(path, *arguments)

    return call


def replace_everywhere(replacements: list[tuple[Any, Any]]) -> None:
    """Replace each original under every name that a loaded module has for it."""
    by_identity = {id(original): replacement for original, replacement in replacements}
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        for name, value in list(names.items()):
            if id(value) in by_identity:
                names[name] = by_identity[id(value)]


def replace_file_functions(operations: Operations) -> None:
    pairs = [(getattr(real, name), function) for name, function in _os_functions(operations).items()]
    pairs += [(real.open_file, _open_file), (real.open_code, lambda path: _open_file(path, "rb"))]
    replacements = [(original, _Replacement(original, layered)) for original, layered in pairs]
    replace_everywhere(replacements)
    io.FileIO = FileIO  # type: ignore[misc, assignment]
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        supported.update([replacement for original, replacement in replacements if original in supported])

    importing = vars(import_system)
    for module, names in (("_os", "stat listdir mkdir open replace unlink"), ("_io", "open_code FileIO")):
        layered = vars(os if module == "_os" else io)
        chosen = {name: _unless_installed(getattr(real, name), layered[name]) for name in names.split()}
        importing[module] = SimpleNamespace(**vars(importing[module]) | chosen)
