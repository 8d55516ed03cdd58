"""Hands the scratch layer's locations to libraries that open files in C, C++ or Rust, below Python's functions."""

import os
import stat
from contextlib import nullcontext, suppress
from functools import partial, wraps
from typing import Any

from dryfit._containment.file_functions import layer_is_off, real_files
from dryfit._containment.imports import when_imported
from dryfit._containment.native_calls import FILL_FOLDER, NATIVE_CALLS, READ, UPDATE, NativeCall
from dryfit._containment.real import real, status_of
from dryfit._containment.staging import Staging

MAX_MAPPED_COPY_BYTES = 2**28
_SQLITE_COMPANIONS = ("-wal", "-journal")


def locate(view: Staging, path: str, access: str, companions: tuple[str, ...] = ()) -> str:
    """Return the path that native code must use in place of the script's."""
    try:
        if access == READ:
            entry = view.find(path)
            origin = view.origin(entry) if entry.kind == stat.S_IFDIR else None
            location = origin if origin and status_of(origin) else view.content(entry)
            with suppress(OSError):  # the script's own spelling keeps a link's name, whose ending may tell the format
                return path if os.path.samestat(real.stat(path), real.stat(location)) else location
            return location
        if access == FILL_FOLDER and "://" not in path:
            os.makedirs(path, exist_ok=True)
        with view.locked():
            for companion in filter(os.path.isfile, [path + ending for ending in companions]):
                view.writable(view.find(companion), keep_content=True)
            entry = view.find(path)
            return view.stage(entry) if entry.kind == stat.S_IFDIR else view.writable(entry, access == UPDATE)
    except (FileNotFoundError, NotADirectoryError):
        # The library must fail in its own way, also where only the script's view lacks the file.
        reaches_real_file = real.access(path if access == READ else os.path.dirname(path) or ".", os.F_OK)
        return f"{view.scratch}/missing/{os.path.basename(path)}" if reaches_real_file else path


def _redirected(view: Staging, call: NativeCall, original: Any) -> Any:
    names = call.parameters.replace("*", "").split()
    position = call.parameters.split("*")[0].count(" ")

    def redirected(*arguments: Any, **named: Any) -> Any:
        given = dict(zip(names, arguments, strict=False)) | named
        path = given.get(names[position])
        if layer_is_off() or not isinstance(path, str | os.PathLike):  # bytes may be the content itself
            return original(*arguments, **named)
        access = call.access if isinstance(call.access, str) else call.access(given)
        location: Any = locate(view, os.fsdecode(path), access, call.companions)
        location = path.__class__(location) if hasattr(path, "with_name") else location  # type: ignore[call-arg]
        if position < len(arguments):
            arguments = (*arguments[:position], location, *arguments[position + 1 :])
        else:
            named[names[position]] = location
        with real_files() if access == READ else nullcontext():  # a renamed file is read under its real name
            return original(*arguments, **named)

    if not isinstance(original, type):
        return wraps(original)(redirected)

    class StandsForClass(type):
        """A native class takes its arguments before any method that can be replaced."""

        def __call__(cls, *arguments: Any, **named: Any) -> Any:
            return redirected(*arguments, **named)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

    return StandsForClass(original.__name__, (), {"__module__": original.__module__})


def _redirect(view: Staging, calls: list[NativeCall], module: Any) -> None:
    for call in calls:
        *owners, name = call.name.split(".")
        owner = module
        for part in owners:
            owner = getattr(owner, part, None)
        if hasattr(owner, name):  # releases differ
            replacement = _redirected(view, call, getattr(owner, name))
            is_static = isinstance(owner, type) and not call.parameters.startswith("self")
            setattr(owner, name, staticmethod(replacement) if is_static else replacement)


def _redirect_sqlite(view: Staging, module: Any) -> None:
    original = module.connect

    @wraps(original)
    def connect(database: Any, *arguments: Any, **named: Any) -> Any:
        from urllib.parse import quote, unquote, urlsplit

        path, query = os.fsdecode(database), None
        if path.startswith("file:") and named.get("uri"):
            path, query = unquote(urlsplit(path).path), urlsplit(path).query
        if layer_is_off() or path in ("", ":memory:") or "mode=memory" in (query or ""):
            return original(database, *arguments, **named)
        only_reads = "mode=ro" in (query or "") or (os.path.exists(path) and not os.access(path, os.W_OK))
        location = locate(view, path, READ if only_reads else UPDATE, _SQLITE_COMPANIONS)
        return original(location if query is None else f"file:{quote(location)}?{query}", *arguments, **named)

    module.connect = connect


def _map_large_files_privately(view: Staging, numpy: Any) -> None:
    """`memmap` opens for update by default, which would copy a whole data set that the script only reads."""
    original = numpy.memmap.__new__

    def new(cls: type, filename: Any, dtype: Any = numpy.uint8, mode: str = "r+", *rest: Any, **named: Any) -> Any:
        if mode in ("r+", "readwrite") and isinstance(filename, str | os.PathLike) and os.path.isfile(filename):
            entry = view.find(filename)
            if not entry.is_system and view.origin(entry) and entry.existing().st_size > MAX_MAPPED_COPY_BYTES:
                mode = "c"
        return original(cls, filename, dtype, mode, *rest, **named)

    numpy.memmap.__new__ = staticmethod(new)


def _redirect_sockets(view: Staging, module: Any) -> None:
    """A socket's path may be only some 100 bytes long, so it lies in a short folder and the layer has a link to it."""
    bind, connect = module.socket.bind, module.socket.connect

    def is_file(socket: Any, address: Any) -> bool:
        return socket.family == module.AF_UNIX and isinstance(address, str) and address[:1] not in ("", "\0")

    def bind_in_layer(socket: Any, address: Any) -> None:
        if is_file(socket, address) and not (address.startswith(view.scratch) or view.find(address).is_system):
            link, address = address, f"{view.scratch}/tmp/{os.urandom(6).hex()}"
            os.symlink(address, link)
        bind(socket, address)

    def connect_in_layer(socket: Any, address: Any) -> None:
        connect(socket, locate(view, address, READ) if is_file(socket, address) else address)

    module.socket.bind, module.socket.connect = bind_in_layer, connect_in_layer


def redirect_native_files(view: Staging) -> None:
    for module, calls in NATIVE_CALLS.items():
        when_imported(module, partial(_redirect, view, calls))
    when_imported("_sqlite3", partial(_redirect_sqlite, view))
    when_imported("numpy", partial(_map_large_files_privately, view))
    when_imported("socket", partial(_redirect_sockets, view))
