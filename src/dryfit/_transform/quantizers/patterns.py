"""Matches module names against the patterns in quantization settings, each library's in its own way."""

import fnmatch
import math
import re
import time
from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import regex

MATCHING_SECONDS = 5  # of CPU, for all the patterns of one checkpoint
MAX_COUNTED_REPEATS = 100_000  # the product of a pattern's {n}, which compiling writes out

_PLAIN_NAME = re.compile(r"[\w.]*\w")
_BOUNDARY = r"(?:(?<=\.)|(?=\.|$))"


class BadPattern(ValueError):
    """A pattern is no regular expression, or takes too long to match."""


class Matcher:
    """Matches regular expressions from a user's file within a limit of time, which Python's own `re` cannot keep."""

    def __init__(self) -> None:
        self._seconds_left: float = MATCHING_SECONDS

    def starts(self, pattern: str, name: str) -> bool:
        """Whether the pattern matches from the start of the name, as in `re.match`."""
        start = time.process_time()
        try:
            return _compiled(pattern).match(name, timeout=max(self._seconds_left, 0)) is not None
        except TimeoutError:
            raise BadPattern(f"the pattern {pattern[:80]!r} takes too long to match") from None
        finally:
            self._seconds_left -= time.process_time() - start


class SkipList:
    """The modules that a list such as `modules_to_not_convert` names, by transformers' `should_convert_module`.

    An entry is the end of a name, or a regular expression for a module and all inside it. One that is no regular
    expression, such as *.gate, is read with wildcards. With `by_prefix` an entry may stop short of a dot, as in older
    releases, where mlp.gate also names mlp.gate_proj.
    """

    def __init__(self, entries: Iterable[str], matcher: Matcher, *, by_prefix: bool = False) -> None:
        self._entries, self._matcher = set(entries), matcher
        self._boundary = "" if by_prefix else _BOUNDARY
        self._patterns = [
            _skip_pattern(entry, self._boundary) for entry in self._entries if not _PLAIN_NAME.fullmatch(entry)
        ]

    def __contains__(self, name: str) -> bool:
        starts = (name[: end.start()] for end in re.finditer(r"\." if self._boundary else ".", name))
        ends = (name[index:] for index in range(len(name)))
        is_named = not (self._entries.isdisjoint(starts) and self._entries.isdisjoint(ends))
        return is_named or any(self._matcher.starts(pattern, name) for pattern in self._patterns)


def tails(name: str) -> list[str]:
    """Return the name as each of the module's ancestors knows it: a.b.c, b.c and c."""
    parts = name.split(".")
    return [".".join(parts[index:]) for index in range(len(parts))]


def _skip_pattern(entry: str, boundary: str) -> str:
    try:
        _compiled(entry)
    except BadPattern:
        return fnmatch.translate(entry)
    return f"(?:{entry}){boundary}"


@lru_cache(maxsize=4096)
def _compiled(pattern: str) -> "regex.Pattern[str]":
    import regex  # few checkpoints have patterns, and every command would wait for it

    try:
        counts = re.findall(r"\{(\d+)", re.sub(r"\s", "", pattern))
        if math.prod(max(int(count), 1) for count in counts) > MAX_COUNTED_REPEATS:
            raise ValueError("it repeats too often")
        return regex.compile(pattern)
    except (regex.error, ValueError, RecursionError) as error:
        raise BadPattern(f"the pattern {pattern[:80]!r} cannot be used: {error}") from error
