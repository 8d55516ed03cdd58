"""The file functions of `os`, carried out in the scratch layer. Each has the name and arguments of the real one."""

import errno
import os
from contextlib import suppress
from stat import S_IFDIR, S_IFREG
from typing import Any

from dryfit._containment.listing import Listing
from dryfit._containment.real import failure, real, status_of
from dryfit._containment.staging import Staging
from dryfit._containment.view import Entry, is_within

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC


def _ends_in_dots(path: Any) -> bool:
    return os.fsdecode(path).rstrip("/").rpartition("/")[2] in (".", "..")


class Operations:
    def __init__(self, view: Staging) -> None:
        self.view = view

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
        path, view = os.fspath(path), self.view
        exclusive = bool(flags & os.O_CREAT and flags & os.O_EXCL)
        follow = not (exclusive or flags & os.O_NOFOLLOW)
        entry = view.settled(view.find(path, dir_fd, follow))
        if entry.is_system or not flags & (_WRITING | os.O_CREAT):
            return real.open(entry.location if entry.is_system else view.content(entry), flags, mode)
        if flags & os.O_CREAT and os.fsdecode(path).endswith("/"):
            raise failure(errno.EISDIR)
        with view.locked():
            entry = view.find(path, dir_fd, follow)
            if not flags & os.O_CREAT:
                entry.existing()
            elif exclusive and entry.status:
                raise failure(errno.EEXIST)
            if entry.kind == S_IFDIR:  # an error, unless it asks for a file without a name
                return real.open(view.stage(entry), flags, mode)
            location = view.writable(entry, keep_content=not flags & os.O_TRUNC)
            if entry.kind in (None, S_IFREG):
                return real.open(location, flags, mode)
        return real.open(location, flags, mode)  # a named pipe waits for its reader, so not under the lock

    def stat(self, path: Any, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> Any:
        return real.stat(path) if isinstance(path, int) else self.view.stat(path, dir_fd, follow_symlinks)

    def lstat(self, path: Any, *, dir_fd: int | None = None) -> Any:
        return self.stat(os.fspath(path), dir_fd=dir_fd, follow_symlinks=False)

    def access(self, path: Any, mode: int, *, dir_fd: int | None = None, **options: bool) -> bool:
        try:
            entry = self.view.find(path, dir_fd, options.get("follow_symlinks", True))
            entry.existing()
            if mode & os.W_OK and entry.kind == S_IFDIR:
                self.view.require_writable(entry)
        except OSError:
            return False
        return bool(real.access(entry.location, mode, **options))

    def readlink(self, path: Any, *, dir_fd: int | None = None) -> Any:
        target = real.readlink(self.view.find(path, dir_fd, follow=False).found_at())
        return os.fsencode(target) if isinstance(os.fspath(path), bytes) else target

    def listdir(self, path: Any = None) -> list[Any]:
        names = self.view.names(self.view.find("." if path is None else path))
        in_bytes = not isinstance(path, int | None) and isinstance(os.fspath(path), bytes)
        return [os.fsencode(name) for name in names] if in_bytes else names

    def scandir(self, path: Any = None) -> Any:
        path = "." if path is None else path
        return Listing(self.view, self.view.find(path), path)

    def getcwd(self) -> str:
        return self.view.script_path(real.getcwd())

    def getcwdb(self) -> bytes:
        return os.fsencode(self.getcwd())

    def chdir(self, path: Any) -> None:
        real.chdir(self.working_folder(path))

    def working_folder(self, path: Any) -> str:
        """Return the real folder where there is one, so that native code still finds its input by relative paths."""
        folder = self.view.find(path)
        if folder.kind != S_IFDIR:
            return folder.found_at()
        if self.view.origin(folder) == folder.path and status_of(folder.path):
            return folder.path
        with self.view.locked():
            return self.view.stage(folder)

    def mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        with self.view.locked():
            entry = self._vacant(os.fsdecode(path).rstrip("/") or path, dir_fd)
            location = self.view.place(entry)
            real.mkdir(location, mode)
            if entry.location != location:  # a download may really make this folder later, and must show through
                self.view.set_origin(location, entry.location)

    def symlink(self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None) -> None:
        with self.view.locked():
            real.symlink(src, self.view.place(self._vacant(dst, dir_fd)))

    def link(
        self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None, **_: bool
    ) -> None:
        with self.view.locked():
            source = self.view.find(src, src_dir_fd, follow=False)
            source.existing()
            target = self._vacant(dst, dst_dir_fd)
            if source.is_system != target.is_system:
                raise failure(errno.EXDEV)
            real.link(self.view.stage(source), self.view.place(target), follow_symlinks=False)

    def make_special(self, function: str, path: Any, *arguments: Any, dir_fd: int | None = None, **named: Any) -> None:
        with self.view.locked():
            getattr(real, function)(self.view.place(self._vacant(path, dir_fd)), *arguments, **named)

    def _vacant(self, path: Any, dir_fd: int | None) -> Entry:
        entry = self.view.find(path, dir_fd, follow=False)
        if entry.status:
            raise failure(errno.EEXIST)
        return entry

    def unlink(self, path: Any, *, dir_fd: int | None = None) -> None:
        with self.view.locked():
            entry = self.view.find(os.fspath(path), dir_fd, follow=False)
            if entry.kind == S_IFDIR:
                raise failure(errno.EISDIR)
            self._remove(entry, real.unlink)

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        with self.view.locked():
            entry = self.view.find(os.fsdecode(path).rstrip("/") or path, dir_fd, follow=False)
            if entry.status and entry.kind != S_IFDIR:
                raise failure(errno.ENOTDIR)
            if entry.status and _ends_in_dots(path):
                raise failure(errno.EINVAL)
            if self.view.names(entry):
                raise failure(errno.ENOTEMPTY)
            self._remove(entry, real.rmdir)

    def _remove(self, entry: Entry, remove: Any) -> None:
        entry.existing()
        location = self.view.place(entry)
        if not entry.is_system:
            self.view.hide(entry)
        if entry.in_layer or entry.is_system:
            remove(location)
            self.view.removed(entry)

    def rename(self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        view = self.view
        with view.locked():
            source, target = view.find(src, src_dir_fd, follow=False), view.find(dst, dst_dir_fd, follow=False)
            if source.is_system != target.is_system:
                raise failure(errno.EXDEV)
            if _ends_in_dots(src) or _ends_in_dots(dst):
                raise failure(errno.EBUSY)
            view.stage(source)
            if source.kind != S_IFDIR and os.fsdecode(dst).endswith("/"):
                raise failure(errno.ENOTDIR)
            if target.status:
                view.stage(target)
                if os.path.samestat(source.existing(), target.status):
                    return
                replaces_folder = source.kind == target.kind == S_IFDIR and not is_within(target.path, source.path)
                if replaces_folder and view.names(target):
                    raise failure(errno.ENOTEMPTY)
            if not source.is_system:
                view.hide(source)
            real.rename(view.place(source), view.place(target))
            view.removed(target)
        with suppress(FileNotFoundError):  # the working folder may have been deleted
            if is_within(working := real.getcwd(), source.path):
                self.chdir(target.path + working[len(source.path) :])

    def truncate(self, path: Any, length: int) -> None:
        if isinstance(path, int):
            real.truncate(path, length)
            return
        with self.view.locked():
            entry = self.view.find(path)
            entry.existing()
            real.truncate(self.view.writable(entry, keep_content=length > 0), length)

    def read_metadata(self, function: str, path: Any, *arguments: Any, **named: Any) -> Any:
        if not isinstance(path, int):
            path = self.view.find(path, follow=named.get("follow_symlinks", True)).found_at()
        return getattr(real, function)(path, *arguments, **named)

    def change_metadata(self, function: str, path: Any, *arguments: Any, **named: Any) -> None:
        view = self.view
        with view.locked():
            # A descriptor that was opened for reading may be the real file's.
            if not isinstance(path, int) or not is_within(view.path_of_descriptor(path), view.scratch):
                entry = view.find(path, named.pop("dir_fd", None), named.get("follow_symlinks", True))
                path = view.stage(entry)
            getattr(real, function)(path, *arguments, **named)
