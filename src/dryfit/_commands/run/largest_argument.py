"""Finds the largest value of a script's own argument that fits, by dry-running it again and again."""

import sys
from collections.abc import Callable

from dryfit._base.errors import ModelError, WorkloadError
from dryfit._commands.memory.largest import largest_fitting
from dryfit._estimate.memory import Footprint
from dryfit._workload.workload import MAX_BATCH


class _NoEffect(Exception):
    """Memory has stopped following the argument, at this value."""


def with_value(argv: list[str], name: str, value: int) -> list[str]:
    """Return the arguments with this one set, in the spelling that they use, or else as NAME=VALUE."""
    words, found = list(argv), False
    for index, word in enumerate(argv):
        if word == name and index + 1 < len(argv):
            words[index + 1], found = str(value), True
        elif word.startswith(f"{name}="):
            words[index], found = f"{name}={value}", True
    return words if found else [*words, f"{name}={value}"]


def given_value(argv: list[str], name: str) -> int | None:
    following = zip(argv, [*argv[1:], ""], strict=False)
    texts = [
        after if word == name else word.partition("=")[2] for word, after in following if word.partition("=")[0] == name
    ]
    if texts and not (texts[-1].isdecimal() and 0 < int(texts[-1]) <= MAX_BATCH):
        raise WorkloadError(f"--find-max searches whole numbers, and {name} is {texts[-1]!r}. Name another argument.")
    return int(texts[-1]) if texts else None


def largest_value(
    argv: list[str], name: str, as_given: Footprint, footprint_with: Callable[[list[str]], Footprint]
) -> tuple[int, list[str]]:
    """Return the largest value that fits, or 0, and warnings."""
    given = given_value(argv, name)
    known = {} if given is None else {given: as_given}
    failures: dict[int, ModelError] = {}

    def footprint_at(value: int) -> Footprint:
        if value in known:
            return known[value]
        print(f"dryfit: trying {name} {value}", file=sys.stderr, flush=True)
        try:
            found = footprint_with(with_value(argv, name, value))
        except ModelError as error:
            if not any(smaller < value for smaller in known):
                raise
            failures[value] = error
            return as_given._replace(fits=False, peak_reserved_bytes=2 * as_given.capacity_bytes)
        peak_bytes = found.peak_allocated_bytes
        if found.fits and any(
            8 * size <= value > 256 and peak_bytes == known[size].peak_allocated_bytes for size in known
        ):
            raise _NoEffect(value)
        known[value] = found
        return found

    try:
        value = largest_fitting(footprint_at, MAX_BATCH, dict(known))
    except _NoEffect as stop:
        value = stop.args[0]
        return value, [
            f"Memory does not grow with {name} up to {value:,}, where the search ended. The data may be too few"
        ]
    if failure := failures.get(value + 1):
        return value, [f"{name} is limited by the script and not by memory: at {value + 1:,}, {failure}".rstrip(".")]
    return value, []
