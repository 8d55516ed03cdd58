"""Writes a folder so that it appears whole or not at all, and so that what was there is never harmed."""

import ctypes
import errno
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from dryfit._base.errors import DryfitError
from dryfit._report import units

_CURRENT_FOLDER, _EXCHANGE = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE


def check_target(target: Path, force: bool, is_own: Callable[[str], object]) -> None:
    """`is_own` knows the names of the files that the command writes. `force` replaces no others."""
    try:
        names = sorted(path.name for path in target.iterdir())
    except FileNotFoundError:
        return
    except OSError as error:
        raise DryfitError(f"Cannot write to {target}: {error.strerror}. Choose another path.") from error
    if other := next((name for name in names if not is_own(name) or (target / name).is_dir()), None):
        raise DryfitError(f"{target} holds {other}, which would be lost. Choose a new or empty folder.")
    if names and not force:
        raise DryfitError(f"{target} is not empty. Add --force to replace what it holds, or choose another folder.")
    if target.resolve() == Path.cwd() or os.path.ismount(target.resolve()):
        raise DryfitError(f"{target} is in use or a mount point, and cannot be replaced. Name a folder inside it.")


@contextmanager
def staged(target: Path, needed_bytes: int, force: bool, is_own: Callable[[str], object]) -> Iterator[Path]:
    """Yields a hidden folder beside `target`, which takes its place if all goes well."""
    check_target(target, force, is_own)
    final = target.resolve()
    partial, replaced, lock = (final.with_name(f".{final.name}.{end}") for end in ("partial", "replaced", "lock"))
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        with _alone(lock):
            _settle(final, replaced)  # what a killed run left
            shutil.rmtree(partial, ignore_errors=True)
            if (free_bytes := shutil.disk_usage(final.parent).free) < needed_bytes:
                needed, free = units.size(needed_bytes), units.size(free_bytes)
                raise DryfitError(f"{target} needs {needed}, and its disk has {free} free. Make room first.")
            try:
                partial.mkdir()
                yield partial
                for path in partial.iterdir():
                    flush(path)
                check_target(target, force, is_own)
                _swap_in(partial, final, replaced)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except filelock.Timeout as error:
        raise DryfitError(f"Another run is writing {target}. Wait for it, or choose another folder.") from error
    except OSError as error:
        advice = "Make room" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Choose another place"
        raise DryfitError(f"Cannot write {target}: {error.strerror}. {advice}; nothing was changed.") from error


def flush(path: Path) -> None:
    """Some file systems report a full disk only now."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def _alone(path: Path) -> Iterator[None]:
    with filelock.FileLock(path, blocking=False):
        try:
            yield
        finally:
            if sys.platform != "win32":  # where the library removes it
                path.unlink(missing_ok=True)


def _swap_in(partial: Path, final: Path, replaced: Path) -> None:
    if not final.exists():
        partial.rename(final)
        return
    shutil.copymode(final, partial)  # a private folder stays private
    if _exchanged(partial, final):
        return
    try:
        final.rename(replaced)
        partial.rename(final)
    finally:
        _settle(final, replaced)


def _settle(final: Path, replaced: Path) -> None:
    """Ends a swap in two steps, wherever it stopped: the old folder comes back unless the new one is in place."""
    if replaced.exists() and not final.exists():
        replaced.rename(final)
    shutil.rmtree(replaced, ignore_errors=True)


def _exchanged(first: Path, second: Path) -> bool:
    """Linux swaps two folders in one step, on most file systems."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return rename is not None and not rename(_CURRENT_FOLDER, bytes(first), _CURRENT_FOLDER, bytes(second), _EXCHANGE)
