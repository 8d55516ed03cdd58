"""The files as the script sees them: the scratch layer on top of the real ones.

The scratch folder holds all of the state, so every process has the same view:

    top/PATH            what the script has at PATH, if it has touched that or anything below it
    origins/INODE       a link to the real folder that shows through a folder of the layer, or to the real file that
                        holds the content of a placeholder, which is a sparse file of the same size, mode and times
    hidden/INODE/NAME   says that NAME in that folder's origin was deleted or moved

Origins go by inode so that they follow renames and hard links, which the system itself carries out in `top`.
"""

import errno
import fcntl
import os
import stat
import sys
from typing import Any

from dryfit._containment.real import failure, real, status_of

SYSTEM_FOLDERS = ("/dev", "/proc")
_MAX_LINKS = 40  # as in Linux


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


class Entry:
    """A name in the view. `path` is what the script calls it, and `location` is where it is on disk."""

    __slots__ = ("in_layer", "is_system", "location", "parent", "path", "status")

    def __init__(
        self, path: str, location: str, status: os.stat_result | None, parent: "Entry | None", in_layer: bool = False
    ) -> None:
        self.path, self.location, self.status, self.in_layer = path, location, status, in_layer
        self.parent: Entry = parent or self
        self.is_system = False

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def kind(self) -> int | None:
        """The file's type, as one of `stat.S_IF*`, or None if there is no file."""
        return None if self.status is None else stat.S_IFMT(self.status.st_mode)

    def existing(self) -> os.stat_result:
        if self.status is None:
            raise failure(errno.ENOENT)
        return self.status

    def found_at(self) -> str:
        self.existing()
        return self.location


class View:
    """Finds and lists files. It changes nothing."""

    def __init__(self, scratch: str) -> None:
        self.scratch = scratch
        self.top = scratch + "/top"
        self.root = Entry("/", self.top, real.lstat(self.top), None, in_layer=True)
        self._scratch_entry = Entry(scratch, scratch, real.lstat(scratch), self.root, in_layer=True)

    def note(self, kind: str, status: os.stat_result) -> str:
        return f"{self.scratch}/{kind}/{status.st_ino}"

    def origin(self, entry: Entry) -> str | None:
        """Return the real folder or file behind an entry that exists, or None if it is all the script's own."""
        if not entry.in_layer:
            return entry.location
        try:
            return str(real.readlink(self.note("origins", entry.existing())))
        except FileNotFoundError:
            return None

    def is_hidden(self, folder: Entry, name: str) -> bool:
        return folder.in_layer and real.access(f"{self.note('hidden', folder.existing())}/{name}", os.F_OK)

    def hidden_names(self, folder: Entry) -> set[str]:
        note = self.note("hidden", folder.existing())
        return set(real.listdir(note)) if folder.in_layer and status_of(note) else set()

    def child(self, folder: Entry, name: str) -> Entry:
        path = f"{folder.path.rstrip('/')}/{name}"
        if path == self.scratch:
            return self._scratch_entry
        if path == self.top:  # a location that native code has handed back to the script
            return self.root
        location = f"{folder.location}/{name}"
        status = status_of(location)
        if status is not None or not folder.in_layer:
            return Entry(path, location, status, folder, folder.in_layer)
        origin = self.origin(folder)
        if origin is None or self.is_hidden(folder, name):
            return Entry(path, location, None, folder)
        location = f"{origin.rstrip('/')}/{name}"
        return Entry(path, location, status_of(location), folder)

    def find(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Entry:
        """Resolve a path as the system would. Only its last part may be missing."""
        text = self.path_of_descriptor(path) if isinstance(path, int) else os.fsdecode(path)
        if not text:
            raise failure(errno.ENOENT)
        if text[0] != "/":
            text = f"{real.getcwd() if dir_fd is None else self.path_of_descriptor(dir_fd)}/{text}"
        entry, must_be_folder, links = self.root, text[-1] == "/", 0
        if is_within(text, self.scratch) and ".." not in text:
            entry, text = self._scratch_entry, text[len(self.scratch) :]
        names = [name for name in reversed(text.split("/")) if name]
        while names:
            name = names.pop()
            if not stat.S_ISDIR(entry.existing().st_mode):
                raise failure(errno.ENOTDIR)
            if name in (".", ".."):
                entry = entry if name == "." else entry.parent
                continue
            if entry is self.root and f"/{name}" in SYSTEM_FOLDERS:
                return self._system_entry("/".join(["", name, *reversed(names)]))
            entry = self.child(entry, name)
            if entry.kind == stat.S_IFLNK and (names or follow or must_be_folder):
                links += 1
                if links > _MAX_LINKS:
                    raise failure(errno.ELOOP)
                target = real.readlink(entry.location)
                entry = self.root if target[0] == "/" else entry.parent
                names += [name for name in reversed(target.split("/")) if name]
        if must_be_folder and entry.kind not in (None, stat.S_IFDIR):
            raise failure(errno.ENOTDIR)
        return entry

    def _system_entry(self, path: str) -> Entry:
        entry = Entry(path, path, status_of(path), self.root)
        entry.is_system = True
        return entry

    def content(self, entry: Entry) -> str:
        """Return where an entry can be read."""
        entry.existing()
        return (self.origin(entry) if entry.kind == stat.S_IFREG else None) or entry.location

    def names(self, folder: Entry) -> list[str]:
        folder.existing()
        names: list[str] = real.listdir(folder.location)
        origin = self.origin(folder)
        if folder.in_layer and origin and status_of(origin):
            taken = {*names, *self.hidden_names(folder)}
            names = [name for name in real.listdir(origin) if name not in taken] + names
        if folder.path == os.path.dirname(self.scratch):  # emptying the temporary folder must spare the layer
            return [name for name in names if name != self._scratch_entry.name]
        return names

    def script_path(self, location: str) -> str:
        return (location[len(self.top) :] or "/") if is_within(location, self.top) else location

    def path_of_descriptor(self, descriptor: int) -> str:
        real.fstat(descriptor)  # raises the system's error for one that is closed
        if sys.platform == "darwin":
            return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
        return str(real.readlink(f"/proc/self/fd/{descriptor}"))
