"""Writes a folder so that it appears whole or not at all, and so that a failure leaves what was there."""

import ctypes
import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dryfit._base.errors import DryfitError
from dryfit._base.partials import partial_path, remove, remove_abandoned, unwinding_on_termination
from dryfit._base.text_file import FilePath

_CURRENT_FOLDER, _EXCHANGE = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE
_LOCK_WAIT_SECONDS = 0.2  # another run may hold the lock for a moment, to clear up after a killed one


def check_new_folder(path: FilePath, flag: str = "The output") -> None:
    if Path(path).exists() and (not Path(path).is_dir() or any(Path(path).iterdir())):
        raise DryfitError(f"{flag} needs a new or empty folder, and {path} is not one. Name another.")


@contextmanager
def staged_folder(path: FilePath, check_target: Callable[[Path], None] = check_new_folder) -> Iterator[Path]:
    """Yield a hidden folder beside `path`, which takes its place if the block succeeds.

    `check_target` raises if what is at `path` may not be replaced. It runs first, and again just before the swap.
    """
    import filelock

    target = Path(path)
    try:
        check_target(target)
        final = target.resolve()
        final.parent.mkdir(parents=True, exist_ok=True)
        with unwinding_on_termination(), _locked(final):
            clear_up_beside(final, is_locked=True)
            with partial_path(final) as partial:
                partial.mkdir()
                yield partial
                for file in (path for path in partial.rglob("*") if path.is_file() and not path.is_symlink()):
                    flush(file)
                check_target(target)
                _swap_in(partial, final)
    except filelock.Timeout as error:
        raise DryfitError(f"Another run is writing {target}. Wait for it, or choose another folder.") from error
    except OSError as error:
        advice = "Make room" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Choose another place"
        raise DryfitError(f"Cannot write {target}: {error.strerror}. {advice}; nothing was changed.") from error


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a private temporary folder that does not outlast a killed run for long."""
    place = Path(tempfile.gettempdir(), f"scratch-{os.urandom(4).hex()}")
    remove_abandoned(place)
    with partial_path(place) as folder:
        folder.mkdir(mode=0o700)
        yield folder


def clear_up_beside(target: Path, *, is_locked: bool = False) -> None:
    """Remove the partial outputs and lock files that killed runs left in the folder of `target`."""
    for unfinished in remove_abandoned(target, is_locked=is_locked):
        if _lock_path(unfinished).exists() and not (is_locked and unfinished == target):
            with suppress(OSError), _locked(unfinished):  # releasing the lock removes its file
                pass


def flush(path: Path) -> None:
    """Force a file onto the disk. Some file systems report a full disk only now."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _lock_path(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.lock")


def _replaced_path(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.replaced")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold the folder's write lock, after recovering from any swap that a killed run left unfinished."""
    import filelock

    with filelock.FileLock(_lock_path(folder), timeout=_LOCK_WAIT_SECONDS):
        try:
            _end_swap(folder)
            yield
        finally:
            if sys.platform != "win32":  # where the library removes it
                _lock_path(folder).unlink(missing_ok=True)


def _swap_in(partial: Path, final: Path) -> None:
    if not final.exists():
        partial.rename(final)
        return
    shutil.copymode(final, partial)  # a private folder stays private
    if _exchanged(partial, final):
        return
    try:
        final.rename(_replaced_path(final))
        partial.rename(final)
    finally:
        _end_swap(final)


def _end_swap(final: Path) -> None:
    """Finish or roll back a two-step swap. The old folder is restored unless the new one is in place."""
    if _replaced_path(final).exists() and not final.exists():
        _replaced_path(final).rename(final)
    remove(_replaced_path(final))


def _exchanged(first: Path, second: Path) -> bool:
    """Swap two folders in one step, which Linux can on most file systems. Return whether it did."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return rename is not None and not rename(_CURRENT_FOLDER, bytes(first), _CURRENT_FOLDER, bytes(second), _EXCHANGE)
