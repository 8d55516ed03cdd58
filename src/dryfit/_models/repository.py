"""Reads the JSON files of a model's folder, or of a Hugging Face repository at one commit."""

import os
import re
from collections.abc import Iterable
from functools import partial
from itertools import product
from pathlib import Path, PurePosixPath
from typing import Any

from dryfit._base.cache import Cache
from dryfit._base.errors import DryfitError, ModelError
from dryfit._base.text_file import read_text
from dryfit._models.hub import fetch_file
from dryfit._tables.json_file import json_in

# transformers makes an object for each of these, even on the meta device.
_CONFIG_LIMITS = {
    re.compile(r"(n|num)_(\w+_)?(layers?|experts)|(en|de)coder_layers|depth"): 10_000,
    re.compile(r"num_labels"): 1_000_000,
}


class Repository:
    """A folder (a Path) or a Hugging Face id (a str). An id keeps to the commit of the first file that is found.

    `parsed` has every file that `json` found, by relative path. `unreached` names the files that the Hub did not answer
    for once the commit was known, which are taken as absent.
    """

    def __init__(self, place: Path | str, revision: str | None = None, similar_names: Iterable[str] = ()) -> None:
        self.place = place
        self.commit: str | None = None
        self.parsed: dict[str, Any] = {}
        self.unreached: list[str] = []
        self._revision, self._similar_names = revision, similar_names

    def label(self, name: str) -> str:
        """Return what a message calls the file."""
        return str(self.place / name) if isinstance(self.place, Path) else f"{self.place}/{name}"

    def inside(self, name: str) -> str:
        """Return a relative path in its plain form, after checking that it does not leave the repository."""
        path = PurePosixPath(name)
        if ".." in path.parts or path.is_absolute() or "\0" in name:
            raise ModelError(f"{self.place} names the file {name!r}, which lies outside it. Correct the name.")
        return str(path)

    def path(self, name: str) -> Path | None:
        """Return where the file lies, after fetching it if need be, or None if there is no such file."""
        name, cache = self.inside(name), commit_cache(self.place, self.commit)
        if isinstance(self.place, Path):
            return self.place / name if os.path.lexists(self.place / name) else None
        if cache and cache.get(("absent", name)):
            return None
        try:
            path = fetch_file(self.place, name, self.commit or self._revision, self._similar_names)
        except DryfitError:
            if self.commit is None:
                raise
            self.unreached.append(name)
            return None
        if path is not None:
            self.commit = path.parents[name.count("/")].name  # the client keeps a file under snapshots/COMMIT/
        elif cache:  # the client notes an absence too, but not one that a mirror reports
            cache.put(("absent", name), "absent")
        return path

    def warnings(self) -> list[str]:
        names = ", ".join(dict.fromkeys(self.unreached))
        return [f"Hugging Face could not be asked for {names} of {self.place}, so none was read"] if names else []

    def json(self, name: str) -> Any:
        """Return the parsed file, or None if there is none."""
        if name not in self.parsed and (path := self.path(name)) is not None:
            if not path.is_file():  # a pipe would never open
                raise ModelError(f"{self.label(name)} is not a file, or is a link to none. Fetch it again.")
            try:
                self.parsed[name] = parse_settings(self.label(name), read_text(path))
            except DryfitError as error:
                raise ModelError(str(error)) from error
        return self.parsed.get(name)

    def settings(self, name: str) -> dict[str, Any] | None:
        """Return a file that must hold a JSON object, or None if there is none."""
        content = self.json(name)
        if name in self.parsed and not isinstance(content, dict):
            raise ModelError(f"{self.label(name)} holds no JSON object. Correct it, or fetch it again.")
        return content  # type: ignore[no-any-return]


def commit_cache(place: Path | str, commit: str | None) -> Cache | None:
    """Return where to keep what is learned of a commit, which never changes. A folder has none."""
    return Cache((place, commit)) if commit else None


def parse_settings(path: object, text: str) -> Any:
    """Parse a config as leniently as transformers does, within the limits on sizes."""
    return json_in(path, text, as_config=partial(_checked, path))


def _checked(path: object, fields: dict[str, Any]) -> Any:
    """Check the sizes in one JSON object of a config, and decode transformers' {"__float__": "Infinity"}."""
    for (name, value), (setting, limit) in product(fields.items(), _CONFIG_LIMITS.items()):
        least = 0 if name in ("num_hidden_layers", "n_layer") else -limit  # elsewhere -1 may mean all, or none
        if isinstance(value, int) and not least <= value <= limit and setting.fullmatch(name):
            raise ModelError(f"{path}: {name} is {value}, outside the limits of 0 to {limit:,}. Correct it.")
    return float(str(fields["__float__"])) if fields.keys() == {"__float__"} else fields
