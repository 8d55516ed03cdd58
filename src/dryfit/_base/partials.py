"""Hidden `.partial` files and folders, in which outputs are built, and their clean-up.

An error, Ctrl-C or SIGTERM removes a run's own at once. Nothing can be done on SIGKILL, so each name says which process
owns it, and the next run that writes in the same folder removes those whose owner has gone.
"""

import os
import platform
import re
import shutil
import signal
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

_NAME = re.compile(r"\.(?P<label>.*)\.dryfit-(?P<machine>[0-9a-f]{8})-(?P<pid>\d{1,9})-\d+\.partial", re.DOTALL)
_MAX_LABEL_BYTES = 150  # a whole name may have 255
_ABANDONED_AFTER_SECONDS = 24 * 3600
_TERMINATING_SIGNALS = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]


@contextmanager
def partial_path(target: Path) -> Iterator[Path]:
    """Yield an unused hidden path beside `target`, and afterwards remove whatever is still there."""
    path = target.with_name(f".{_label(target)}.dryfit-{_machine()}-{os.getpid()}-{threading.get_ident()}.partial")
    with unwinding_on_termination():
        try:
            remove(path)  # a killed process may have had this one's id
            yield path
        finally:
            remove(path)


def remove_abandoned(target: Path, *, is_locked: bool = False) -> list[Path]:
    """Remove the partials that killed runs left beside `target`, and return their intended paths.

    With `is_locked`, the caller holds the lock of `target`, so any partial of that name has lost its owner.
    """
    try:
        paths = [path for path in target.parent.iterdir() if ".partial" in path.name]
    except OSError:  # a folder may allow writing and not listing
        return []
    unfinished = []
    for path in paths:
        if found := _NAME.fullmatch(path.name):
            is_this_target = found["label"] == _label(target)
            if (is_locked and is_this_target) or _has_lost_owner(path, found["machine"], int(found["pid"])):
                remove(path)
                unfinished.append(path.parent / found["label"])
        elif _is_left_by_first_release(path, target, is_locked):
            remove(path)
    return unfinished


def remove(path: Path) -> None:
    """Remove a file or a folder, if it is there and this user may."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def _label(target: Path) -> str:
    name = os.fsencode(target.name)
    return target.name if len(name) <= _MAX_LABEL_BYTES else f"{target.name[:30]}{zlib.crc32(name):08x}"


def _machine() -> str:
    """Return an id of this host and PID namespace, since several hosts or containers may share a folder."""
    pid_namespace = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    return f"{zlib.crc32(os.fsencode(platform.node() + pid_namespace)):08x}"


def _has_lost_owner(path: Path, machine: str, pid: int) -> bool:
    """Return whether the partial's process has ended. Another machine's partial is judged by its age."""
    import psutil

    return not psutil.pid_exists(pid) if machine == _machine() else _is_long_untouched(path)


def _is_long_untouched(path: Path) -> bool:
    try:
        last_write = max(each.lstat().st_mtime for each in (path, *path.rglob("*")))
    except OSError:  # its owner has just renamed or removed something
        return False
    return time.time() - last_write > _ABANDONED_AFTER_SECONDS


def _is_left_by_first_release(path: Path, target: Path, is_locked: bool) -> bool:
    """Return whether this is a stale partial of `target` from the first release.

    That release's names do not contain "dryfit", so those of other targets could be another program's.
    """
    if found := re.fullmatch(rf"\.{re.escape(target.name[-50:])}\.(\d{{1,9}})-\d+\.partial", path.name):
        return _has_lost_owner(path, _machine(), int(found[1]))
    if re.fullmatch(rf"\.{re.escape(target.name)}\.partial-\w{{8}}", path.name):
        return _is_long_untouched(path)
    return is_locked and path.name == f".{target.name}.partial"


class Terminated(BaseException):
    """An exception raised on SIGTERM or SIGHUP, which passes `except Exception` so that `finally` blocks run."""


@contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """Let SIGTERM and SIGHUP unwind the block as Ctrl-C does, and then end the process as they would have.

    A program's own handlers are left alone, and Python lets only the main thread set one.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    taken = [each for each in _TERMINATING_SIGNALS if is_main_thread and signal.getsignal(each) == signal.SIG_DFL]
    received: list[int] = []

    def unwind(number: int, _: object) -> NoReturn:
        received.append(number)
        raise Terminated

    try:
        for each in taken:
            signal.signal(each, unwind)
        yield
    finally:
        for each in taken:
            signal.signal(each, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
            raise SystemExit(128 + received[0])  # a container's first process outlives its own signal
