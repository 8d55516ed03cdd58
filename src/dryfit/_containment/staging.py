"""Brings real files and folders into the scratch layer, where the system can then change them."""

import errno
import fcntl
import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from dryfit._containment.real import failure, make_empty_file, real, status_of
from dryfit._containment.view import Entry, View

_COPY_BYTES = 2**22


class Staging(View):
    """A view that can be changed. Each step leaves it whole, so only writers need the lock."""

    def __init__(self, scratch: str) -> None:
        super().__init__(scratch)
        self._thread = threading.local()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other threads and processes from writing. A signal handler or a finalizer may enter again."""
        if getattr(self._thread, "holds_lock", False):
            yield
            return
        lock = real.open(self.scratch, os.O_RDONLY)
        try:
            self._thread.holds_lock = True
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # closing would not release it if another thread has forked
            self._thread.holds_lock = False
            real.close(lock)

    def stage(self, entry: Entry) -> str:
        """Put an entry that exists into the layer, without its content, and return its location."""
        entry.existing()
        if entry.in_layer or entry.is_system:
            return entry.location
        location = f"{self.stage(entry.parent)}/{entry.name}"
        if status_of(location) is None:
            draft = f"{self.scratch}/draft-{os.urandom(8).hex()}"
            self._imitate(entry, draft)
            real.rename(draft, location)
        entry.location, entry.status, entry.in_layer = location, real.lstat(location), True
        return location

    def settled(self, entry: Entry) -> Entry:
        """Stage a real folder that the script has moved, since a descriptor must tell the script's path for it.

        `stat` does so too, because `shutil.rmtree` checks that it has opened the folder that it saw.
        """
        if entry.kind == stat.S_IFDIR and not entry.in_layer and entry.location != entry.path:
            with self.locked():
                self.stage(entry)
        return entry

    def stat(self, path: Any, dir_fd: int | None, follow: bool) -> os.stat_result:
        entry = self.settled(self.find(path, dir_fd, follow))
        status: os.stat_result = real.stat(entry.location) if entry.is_system and follow else entry.existing()
        return status

    def _imitate(self, entry: Entry, draft: str) -> None:
        status = entry.existing()
        if entry.kind == stat.S_IFLNK:
            real.symlink(real.readlink(entry.location), draft)
        else:
            is_folder = entry.kind == stat.S_IFDIR
            if is_folder:
                real.mkdir(draft)
            else:
                make_empty_file(draft)
                real.truncate(draft, status.st_size)
            real.chmod(draft, stat.S_IMODE(status.st_mode) | (stat.S_IRWXU if is_folder else 0))
            self.set_origin(draft, entry.location)
        real.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)

    def set_origin(self, location: str, origin: str) -> None:
        status = real.lstat(location)
        self.forget(status)
        real.symlink(origin, self.note("origins", status))

    def place(self, entry: Entry) -> str:
        """Return the location at which an entry may be made, replaced or removed."""
        if entry.is_system:
            return entry.location
        self.require_writable(entry.parent)
        return f"{self.stage(entry.parent)}/{entry.name}"

    def require_writable(self, entry: Entry) -> None:
        """Refuse what the system would refuse. The layer's copy belongs to this user, so it cannot tell."""
        if entry.in_layer and entry.kind != stat.S_IFDIR:
            return
        origin = self.origin(entry)
        if origin and status_of(origin) and not real.access(origin, os.W_OK):
            raise failure(errno.EACCES)

    def writable(self, entry: Entry, keep_content: bool) -> str:
        """Return a location at which the entry can be opened for writing."""
        if entry.status is None:
            return self.place(entry)
        if entry.is_system or entry.kind != stat.S_IFREG:
            return entry.location
        self.require_writable(entry)
        location = self.stage(entry)
        if origin := self.origin(entry):
            with real.open_file(location, "r+b" if keep_content else "wb") as copy:
                if keep_content:
                    with real.open_file(origin, "rb") as original:
                        while block := original.read(_COPY_BYTES):
                            copy.write(block)
            if keep_content:
                real.utime(location, ns=(entry.status.st_atime_ns, entry.status.st_mtime_ns))
            self.forget(entry.status)
        return location

    def hide(self, entry: Entry) -> None:
        """Keep the real file of this name from showing once the layer has none."""
        self.stage(entry.parent)
        origin = self.origin(entry.parent)
        if origin and status_of(f"{origin}/{entry.name}"):
            notes = self.note("hidden", entry.parent.existing())
            with suppress(FileExistsError):
                real.mkdir(notes)
            make_empty_file(f"{notes}/{entry.name}")

    def removed(self, entry: Entry) -> None:
        """Drop the notes on an entry that is gone, since its inode will be used again."""
        if entry.in_layer and entry.status and (entry.kind == stat.S_IFDIR or entry.status.st_nlink == 1):
            self.forget(entry.status)

    def forget(self, status: os.stat_result) -> None:
        with suppress(FileNotFoundError):
            real.unlink(self.note("origins", status))
            notes = self.note("hidden", status)
            for name in real.listdir(notes):
                real.unlink(f"{notes}/{name}")
            real.rmdir(notes)
