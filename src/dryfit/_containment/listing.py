"""What `os.scandir` returns under the scratch layer."""

import os
import stat
from collections.abc import Iterator
from types import GenericAlias
from typing import Any, Self

from dryfit._containment.real import real
from dryfit._containment.staging import Staging
from dryfit._containment.view import Entry


class ListedFile:
    """Stands for `os.DirEntry`, which cannot be made from Python."""

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def __init__(self, view: Staging, folder: Entry, name: Any, path: Any, kind: int | None) -> None:
        self.name, self.path = name, path
        self._view, self._folder, self._known_kind = view, folder, kind

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return self._view.stat(f"{self._folder.path}/{os.fsdecode(self.name)}", None, follow_symlinks)

    def _kind(self, follow_symlinks: bool) -> int | None:
        try:
            return self._known_kind or stat.S_IFMT(self.stat(follow_symlinks=follow_symlinks).st_mode)
        except FileNotFoundError:
            return None

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._kind(follow_symlinks) == stat.S_IFDIR

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._kind(follow_symlinks) == stat.S_IFREG

    def is_symlink(self) -> bool:
        return self._kind(False) == stat.S_IFLNK

    def is_junction(self) -> bool:
        return False

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"


def _plain_kinds(folder: str) -> dict[str, int]:
    """Return the types that come free with a listing, so that walking a data set needs no call for each file."""
    with real.scandir(folder) as listing:
        return {
            item.name: stat.S_IFDIR if item.is_dir() else stat.S_IFREG
            for item in listing
            if not item.is_symlink() and (item.is_dir() or item.is_file())
        }


class Listing:
    """The files of one folder, as an iterator and a context manager."""

    def __init__(self, view: Staging, folder: Entry, given: Any) -> None:
        names = view.names(folder)
        kinds = _plain_kinds(folder.location)
        prefix = "" if isinstance(given, int) else os.fspath(given)
        spell: Any = os.fsencode if isinstance(prefix, bytes) else str
        prefix = os.path.join(prefix, prefix[:0])
        self._files: Iterator[ListedFile] = (
            ListedFile(view, folder, spell(name), prefix + spell(name), kinds.get(name)) for name in names
        )

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> ListedFile:
        return next(self._files)

    def close(self) -> None:
        self._files = iter(())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
