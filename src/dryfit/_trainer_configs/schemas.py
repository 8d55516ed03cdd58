"""Sorts the keys that no reader took, and tells a file's trainer from its keys. schemas.toml has the lists."""

import difflib
import tomllib
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from dryfit._trainer_configs.config_file import ConfigFile
from dryfit._trainer_configs.keys import Keys, shown
from dryfit._workload.option import in_words
from dryfit._workload.workload import Trainer

# Of trainers that know as many of a file's keys, the first is taken.
_TRAINERS: tuple[Trainer, ...] = ("transformers", "trl", "llamafactory", "axolotl", "torchtitan")
_MOST_LISTED = 12
_OFF = (None, False, "", [], {}, "none", "no", "false")


class Schema(NamedTuple):
    """The keys of one kind of file, as dotted paths that may have wildcards."""

    name: str
    quiet: tuple[str, ...]  # those that a reader takes where they apply, and those that change neither memory nor speed
    unmodelled: Mapping[str, Any]  # each with the value, besides "off", at which it changes nothing

    def knows(self, path: str) -> bool:
        return any(
            fnmatchcase(path, known) or known.startswith(f"{path}.") for known in (*self.quiet, *self.unmodelled)
        )


@cache
def schema_of(kind: str) -> Schema:
    entry = _entries()[kind]
    quiet, unmodelled = f"{entry.get('read', '')} {entry['harmless']}".split(), {}
    for prefix, included in entry.get("includes", {}).items():
        other = schema_of(included)
        quiet += [prefix + path for path in other.quiet]
        unmodelled |= {prefix + path: value for path, value in other.unmodelled.items()}
    for word in entry.get("unmodelled", "").split():
        path, _, value = word.partition("=")
        unmodelled[path] = value
    return Schema(entry["name"], tuple(quiet), unmodelled)


def likeliest_trainers(file: ConfigFile) -> list[Trainer]:
    """Return the trainers that know the most of a main file's keys, the likeliest first. There may be none."""
    if "base_model" in file.keys:
        return ["axolotl"]
    names = [str(name) for name in file.keys][:200]
    counts = {trainer: sum(map(schema_of(trainer).knows, names)) for trainer in _TRAINERS}
    if any(isinstance(file.keys.get(name), dict) for name in ("job", "training")) and counts["torchtitan"] > 1:
        return ["torchtitan"]
    best = [trainer for trainer in _TRAINERS if counts[trainer] == max(counts.values()) >= len(names) / 4]
    if "trl" in best and "dataset_name" in file.keys and file.format == "yaml":  # Trainer's scripts take only JSON
        best.sort(key=lambda trainer: trainer != "trl")
    return best


def unread_warnings(keys: Keys, kind: str) -> Iterator[str]:
    """Yield a warning for the keys that matter and are not modelled, and one for each that the trainer lacks."""
    schema = schema_of(kind)
    unmodelled, unknown = [], []
    for path, value in _leaves(keys.unread(), schema):
        inert = next((value for known, value in schema.unmodelled.items() if fnmatchcase(path, known)), None)
        if inert is not None:
            unmodelled += [] if _is_inert(value, inert) else [f"{shown(path)}: {shown(value)}"]
        elif not schema.knows(path) and value is not None:
            unknown.append(path)
    for said in unmodelled[:_MOST_LISTED]:
        yield f"{said} is not modelled, and may change memory or speed"
    if more := unmodelled[_MOST_LISTED:]:
        yield f"Nor are these modelled: {', '.join(said.partition(':')[0] for said in more[:100])}"
    known = [path for path in (*schema.quiet, *schema.unmodelled) if "*" not in path]
    nearest = {path: difflib.get_close_matches(path[:100], known, 1, 0.8) for path in unknown[:_MOST_LISTED]}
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
        listed = (*schema.quiet, *schema.unmodelled)
        if isinstance(value, dict) and any(known.startswith(f"{path}.") for known in listed):
            yield from _leaves(((f"{path}.{name}", child) for name, child in value.items()), schema)
        else:
            yield path, value


def _is_inert(value: Any, inert: str) -> bool:
    if isinstance(value, dict) and value.get("enabled") is False:
        return True
    if inert == "true":
        return value in (None, True)
    return (value.lower() if isinstance(value, str) else value) in _OFF or shown(value).removesuffix(".0") == inert


@cache
def _entries() -> dict[str, Any]:
    return tomllib.loads((files(__package__) / "schemas.toml").read_text(encoding="utf-8"))
