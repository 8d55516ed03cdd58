"""Edits of a trainer's files, and the copy of their keys on which a writer makes them."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from enum import Enum
from typing import Any, NamedTuple

from dryfit._trainer_configs.config_file import Kind

KeyPath = tuple[str, ...]


class _Removed(Enum):
    KEY = "removed"


REMOVED = _Removed.KEY  # as a value, it takes the key out


class Edit(NamedTuple):
    """A key's new value. An empty path stands for a whole file, which is new or no longer needed."""

    kind: Kind
    path: KeyPath
    value: Any
    after: Sequence[str] = ()  # the keys that it should follow, if it is new


def nested(path: KeyPath, value: Any, within: Any = None) -> Any:
    """Return a copy of `within` that has the value at this path. Mappings are made on the way as needed."""
    if not path:
        return value
    mapping = dict(within) if isinstance(within, Mapping) else {}
    mapping[path[0]] = nested(path[1:], value, mapping.get(path[0]))
    return {key: own for key, own in mapping.items() if own is not REMOVED}


def value_at(content: Any, path: KeyPath) -> Any:
    """Return the value at this path, or REMOVED if there is none."""
    for key in path:
        content = content.get(key, REMOVED) if isinstance(content, Mapping) else REMOVED
    return content


class EditedKeys:
    """The contents of a trainer's files, by their kinds, as a writer changes them."""

    def __init__(self, contents: Mapping[Kind, dict[str, Any]]) -> None:
        self._original = dict(contents)
        self.contents = dict(contents)
        self._touched: dict[tuple[Kind, KeyPath], Sequence[str]] = {}

    def put(self, kind: Kind, path: KeyPath, value: Any, after: Sequence[str] = ()) -> None:
        self.contents = nested((kind, *path), deepcopy(value), self.contents)
        # A key within a mapping that is new is a part of that mapping's edit.
        ends = (end for end in range(len(path)) if not isinstance(value_at(self._original, (kind, *path[:end])), dict))
        self._touched.setdefault((kind, path[: next(ends, len(path))]), after)

    def edits(self) -> list[Edit]:
        """Return the fewest edits that lead from the original contents to these."""
        found = []
        for (kind, path), after in self._touched.items():
            old, new = (value_at(contents, (kind, *path)) for contents in (self._original, self.contents))
            is_covered = any((kind, path[:end]) in self._touched for end in range(len(path)))
            if old != new and not is_covered:
                found.append(Edit(kind, path, new, after))
        return found


class Section(NamedTuple):
    """A mapping in one of the files, whose keys are named with dots."""

    files: EditedKeys
    kind: Kind = "main"
    prefix: KeyPath = ()

    def __contains__(self, key: object) -> bool:
        return self._value(str(key)) is not REMOVED

    def within(self, key: str) -> "Section":
        return self._replace(prefix=self._path(key))

    def get(self, key: str, default: Any = None) -> Any:
        """Return a key's value. One that is null counts as missing."""
        value = self._value(key)
        return default if value is None or value is REMOVED else value

    def spelling(self, *keys: str) -> str:
        """Return the first of a setting's names that the file uses, or else the first."""
        return next((key for key in keys if key in self), keys[0])

    def set(self, key: str, value: Any, *after: str, default: Any = REMOVED) -> None:
        """Give a key this value, unless it is missing and the value is its default."""
        if self.get(key, default) != value:
            self.files.put(self.kind, self._path(key), value, after)

    def switch(self, key: str, is_on: object, *after: str) -> None:
        """Set a key that is off by default. Any true value that it has, such as `auto`, already means on."""
        if bool(self.get(key)) != bool(is_on):
            self.set(key, bool(is_on), *after)

    def remove(self, *keys: str) -> None:
        for key in keys:
            if self.get(key) is not None:
                self.files.put(self.kind, self._path(key), REMOVED)

    def _path(self, key: str) -> KeyPath:
        return (*self.prefix, *filter(None, key.split(".")))

    def _value(self, key: str) -> Any:
        return value_at(self.files.contents, (self.kind, *self._path(key)))
