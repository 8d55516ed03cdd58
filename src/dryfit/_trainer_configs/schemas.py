"""Sorts the keys that no reader took, and tells a file's trainer from its keys. schemas.toml has the lists."""

import difflib
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from typing import Any

from dryfit._trainer_configs.config_file import ConfigFile
from dryfit._trainer_configs.keys import Keys, shown
from dryfit._workload.option import in_words
from dryfit._workload.workload import Trainer

# Of trainers that know as many of a file's keys, the first is taken.
_TRAINERS: tuple[Trainer, ...] = ("transformers", "trl", "llamafactory", "axolotl", "torchtitan")
_MOST_LISTED, _MOST_COMPARED = 12, 200
_OFF: tuple[object, ...] = (None, False, "", [], {}, "none", "no", "false")


@dataclass(frozen=True)
class Schema:
    """The keys of one kind of file, as dotted paths that may have wildcards."""

    name: str
    quiet: tuple[str, ...]  # those that a reader takes where they apply, and those that change neither memory nor speed
    unmodelled: Mapping[str, str]  # each with the value, besides "off", at which it changes nothing
    costly: frozenset[str]  # the unmodelled keys that are known to take memory

    @cached_property
    def exact(self) -> frozenset[str]:
        return frozenset(path for path in (*self.quiet, *self.unmodelled) if "*" not in path)

    @cached_property
    def tables(self) -> frozenset[str]:
        """The tables of which single keys are listed."""
        paths = (*self.quiet, *self.unmodelled)
        return frozenset(path[:end] for path in paths for end, letter in enumerate(path) if letter == ".")

    def knows(self, path: str) -> bool:
        patterns = (known for known in (*self.quiet, *self.unmodelled) if "*" in known)
        return path in self.exact or path in self.tables or any(_matches(path, pattern) for pattern in patterns)

    def inert_value(self, path: str) -> str | None:
        """Return the value at which an unmodelled key changes nothing, or None for any other key."""
        return next((value for pattern, value in self.unmodelled.items() if _matches(path, pattern)), None)


@cache
def schema_of(kind: str) -> Schema:
    entry = _entries()[kind]
    quiet, costly = f"{entry.get('read', '')} {entry['harmless']}".split(), entry.get("costly", "").split()
    unmodelled: dict[str, str] = dict.fromkeys(costly, "")
    for prefix, included in entry.get("includes", {}).items():
        other = schema_of(included)
        quiet += [prefix + path for path in other.quiet]
        costly += [prefix + path for path in other.costly]
        unmodelled |= {prefix + path: value for path, value in other.unmodelled.items()}
    for word in entry.get("unmodelled", "").split():
        path, _, value = word.partition("=")
        unmodelled[path] = value
    return Schema(entry["name"], tuple(quiet), unmodelled, frozenset(costly))


def likeliest_trainers(file: ConfigFile) -> list[Trainer]:
    """Return the trainers that know the most of a main file's keys, the likeliest first. There may be none."""
    if "base_model" in file.keys:
        return ["axolotl"]
    names = [str(name) for name in file.keys][:_MOST_COMPARED]
    counts = {trainer: sum(map(schema_of(trainer).knows, names)) for trainer in _TRAINERS}
    model = file.keys.get("model")
    if isinstance(model, dict) and "flavor" in model:
        return ["torchtitan"]
    best = [trainer for trainer in _TRAINERS if counts[trainer] == max(counts.values()) >= len(names) / 2]
    if not best and "model_name_or_path" in file.keys:  # a script of the user's own, with keys of its own
        return [max(_TRAINERS, key=counts.__getitem__)]
    if "trl" in best and "dataset_name" in file.keys and file.format == "yaml":  # Trainer's scripts take only JSON
        best.sort(key=lambda trainer: trainer != "trl")
    return best


def unread_warnings(keys: Keys, kind: str) -> Iterator[str]:
    """Yield a warning for the keys that matter and are not modelled, and one for each that the trainer lacks."""
    schema = schema_of(kind)
    unmodelled, unknown = [], []
    for path, value in _leaves(keys.unread(), schema):
        if (inert := schema.inert_value(path)) is not None:
            unmodelled += [] if _is_inert(value, inert) else [(path, value)]
        elif not schema.knows(path) and value is not None:
            unknown.append(path)
    for path, value in unmodelled[:_MOST_COMPARED]:
        effect = "the real run needs more memory" if path in schema.costly else "may change memory or speed"
        yield f"{shown(path)}: {shown(value)} is not modelled, and {effect}"
    known = sorted(schema.exact | schema.tables)
    nearest = {path: difflib.get_close_matches(shown(path), known, 1, 0.8) for path in unknown[:_MOST_LISTED]}
    for path, matches in nearest.items():
        if matches:
            yield f"{schema.name} has no key {shown(path)}, so it was ignored. Did you mean {matches[0]}?"
    if others := [shown(path) for path in unknown if not nearest.get(path)]:
        listed = (
            others if len(others) <= _MOST_LISTED else [*others[:_MOST_LISTED], f"{len(others) - _MOST_LISTED} more"]
        )
        verb = "it was" if len(others) == 1 else "they were"
        yield f"{schema.name} has no key {in_words(listed, 'or')}, so {verb} ignored"


def _leaves(unread: Iterator[tuple[str, Any]], schema: Schema) -> Iterator[tuple[str, Any]]:
    """Yield the unread keys, going into each table of which the schema lists single keys."""
    for path, value in unread:
        if isinstance(value, dict) and path in schema.tables:
            yield from _leaves(((f"{path}.{name}", child) for name, child in value.items()), schema)
        else:
            yield path, value


def _matches(path: str, pattern: str) -> bool:
    """A pattern has one * at most."""
    start, has_wildcard, end = pattern.partition("*")
    return path.startswith(start) and path.endswith(end) if has_wildcard else path == pattern


def _is_inert(value: Any, inert: str) -> bool:
    if isinstance(value, dict) and value.get("enabled") is False:
        return True
    if inert == "true":
        return value in (None, True)
    return (value.lower() if isinstance(value, str) else value) in _OFF or shown(value).removesuffix(".0") == inert


@cache
def _entries() -> dict[str, Any]:
    return tomllib.loads((files(__package__) / "schemas.toml").read_text(encoding="utf-8"))
