"""Compares the scratch layer with the real files, to say what the script would have done to them."""

import os
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dryfit._containment.real import status_of
from dryfit._containment.view import Entry, View, is_within


@dataclass(frozen=True)
class FileChange:
    """One file, or one empty folder, by its absolute path."""

    path: Path
    action: Literal["created", "changed", "deleted"]


def cache_folders(environment: Mapping[str, str]) -> list[str]:
    """Return the folders in which libraries keep what they can make again."""
    home = os.path.expanduser("~")
    caches = environment.get("XDG_CACHE_HOME", f"{home}/.cache")
    hugging_face = environment.get("HF_HOME", f"{caches}/huggingface")
    folders = [f"{hugging_face}/{name}" for name in ("hub", "datasets", "modules", "xet", "assets", "metrics")]
    folders += [f"{caches}/{name}" for name in ("dryfit", "fontconfig", "matplotlib", "pip", "torch_extensions")]
    folders += [f"{home}/{name}" for name in (".triton", ".nv", ".config/matplotlib")]
    folders.append(environment.get("TORCH_HOME", f"{caches}/torch") + "/hub")
    variables = ("HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "TRITON_CACHE_DIR", "DRYFIT_CACHE_DIR")
    folders += [environment[name] for name in variables if environment.get(name)]
    resolved = [os.path.realpath(os.path.expanduser(folder)) for folder in folders]
    return [folder for folder in resolved if not is_within(os.getcwd(), folder)]


def find_changes(view: View, caches: list[str]) -> list[FileChange]:
    changes = _Comparison(view, caches).of(view.root, status_of("/"))
    return sorted(changes, key=lambda change: change.path)


def _summary(status: os.stat_result) -> tuple[int, ...]:
    return status.st_mode, status.st_size, status.st_mtime_ns


@dataclass
class _Comparison:
    view: View
    caches: list[str]

    def of(self, entry: Entry, before: os.stat_result | None) -> Iterator[FileChange]:
        untouched = entry.status is not None and entry.location == entry.path
        if untouched or entry.name == "__pycache__" or entry.path in self.caches:
            return
        was_folder, is_folder = before is not None and stat.S_ISDIR(before.st_mode), entry.kind == stat.S_IFDIR
        names = self._names_to_compare(entry, was_folder, is_folder)
        for name in names:
            path = os.path.join(entry.path, name)
            child = self.view.child(entry, name) if is_folder else Entry(path, "", None, entry)
            yield from self.of(child, status_of(path) if was_folder else None)
        # A folder that holds anything is told by its files.
        was_there = before is not None and not (was_folder and (names or is_folder))
        is_there = entry.status is not None and not (is_folder and (names or was_folder))
        if was_there != is_there:
            yield FileChange(Path(entry.path), "created" if is_there else "deleted")
        elif before and is_there and self._differs(entry, before):
            yield FileChange(Path(entry.path), "changed")

    def _names_to_compare(self, entry: Entry, was_folder: bool, is_folder: bool) -> set[str]:
        if is_folder and self.view.origin(entry) == entry.path:
            return {*os.listdir(entry.location), *self.view.hidden_names(entry)}
        return {*(self.view.names(entry) if is_folder else ()), *(os.listdir(entry.path) if was_folder else ())}

    def _differs(self, entry: Entry, before: os.stat_result) -> bool:
        if entry.kind == stat.S_IFLNK and stat.S_ISLNK(before.st_mode):
            return os.readlink(entry.location) != os.readlink(entry.path)
        return self.view.origin(entry) not in (None, entry.path) or _summary(entry.existing()) != _summary(before)
