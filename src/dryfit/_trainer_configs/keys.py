"""Reads a config's values by type, and remembers which keys were read."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from dryfit._base.errors import WorkloadError
from dryfit._base.printable import printable
from dryfit._workload.option import in_words

T = TypeVar("T")

_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
_LONGEST_SHOWN = 60


@dataclass(frozen=True)
class Keys:
    """One table of a file. A getter takes a key's spellings, and returns the first that has a value, or None.

    An empty value counts as absent. Numbers and switches may be text, as YAML 1.1 leaves 5e8 and a quoted "true".
    """

    label: str
    values: Mapping[str, Any]
    prefix: str = ""  # the dotted path to this table
    asked: set[str] = field(default_factory=set)  # shared by all tables of the file

    def spelling(self, *names: str) -> str:
        """Return the name that has a value, or else the first."""
        return next((name for name in names if self.values.get(name) not in (None, "")), names[0])

    def raw(self, *names: str) -> Any:
        self.asked.update(self.prefix + name for name in names)
        value = self.values.get(self.spelling(*names))
        return None if value == "" else value

    def has(self, *names: str) -> bool:
        """Return whether one of the keys has a value, without counting it as read."""
        return self.values.get(self.spelling(*names)) not in (None, "")

    def is_auto(self, *names: str) -> bool:
        return str(self.raw(*names)).strip().lower() == "auto"

    def switch(self, *names: str) -> bool | None:
        if (value := self.raw(*names)) is None:
            return None
        if (word := str(value).strip().lower()) not in _TRUE + _FALSE:
            raise self.fault(*names, should="be true or false")
        return word in _TRUE

    def number(self, *names: str, least: float = 0, below: float = math.inf) -> float | None:
        if (value := self.raw(*names)) is None:
            return None
        if not least <= (number := _as_number(value)) < below:
            limit = f" and below {below:g}" if below < math.inf else ""
            raise self.fault(*names, should=f"be a number of at least {least:g}{limit}")
        return number

    def count(self, *names: str, least: int = 1, most: int = 2**24) -> int | None:
        if (value := self.raw(*names)) is None:
            return None
        if not (least <= (number := _as_number(value)) <= most and number.is_integer()):
            raise self.fault(*names, should=f"be a whole number from {least} to {most:,}")
        return int(number)

    def text(self, *names: str) -> str | None:
        value = self.raw(*names)
        if isinstance(value, dict | list):
            raise self.fault(*names, should="be one name")
        # YAML 1.1 reads a bare `no` as false.
        return None if value is None else "no" if value is False else "yes" if value is True else str(value).strip()

    def choice(self, meanings: Mapping[str, T | None], *names: str) -> T | None:
        """Return what the value means. Case does not matter."""
        if (text := self.text(*names)) is None:
            return None
        by_lowercase = {word.lower(): meaning for word, meaning in meanings.items()}
        if text.lower() not in by_lowercase:
            raise self.fault(*names, should=f"be {in_words(list(meanings), 'or')}")
        return by_lowercase[text.lower()]

    def names(self, *names: str) -> list[str]:
        """Return a list of names, which may be written as one text with commas."""
        value = self.raw(*names)
        items = value.split(",") if isinstance(value, str) else value or []
        if not isinstance(items, list) or any(isinstance(item, dict | list) for item in items):
            raise self.fault(*names, should="be a list of names")
        return [str(item).strip() for item in items if item is not None and str(item).strip()]

    def table(self, *names: str) -> Self:
        """Return a nested table, which is empty if there is none. Trainer also takes one as a text of JSON."""
        name = self.spelling(*names)
        value = self.values.get(name) or {}
        if isinstance(value, str):
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        if not isinstance(value, dict):
            raise self.fault(name, should="hold keys with values")
        self.asked.update(f"{self.prefix}{each}." for each in names)
        return type(self)(self.label, value, f"{self.prefix}{name}.", self.asked)

    def said(self, *names: str) -> str:
        """Return the key with its value, as a message quotes it."""
        name = self.spelling(*names)
        return f"{self.prefix}{name}: {shown(self.values.get(name))}"

    def fault(self, *names: str, should: str) -> WorkloadError:
        name = self.spelling(*names)
        value = shown(self.values.get(name))
        return WorkloadError(f"{self.label}: {self.prefix}{name} cannot be {value}: it should {should}. Correct it.")

    def unread(self) -> Iterator[tuple[str, Any]]:
        """Yield the dotted path and the value of each key that no getter was asked for."""
        for name, value in self.values.items():
            path = f"{self.prefix}{name}"
            if f"{path}." in self.asked:
                if isinstance(value, dict):
                    yield from type(self)(self.label, value, f"{path}.", self.asked).unread()
            elif path not in self.asked:
                yield path, value


def shown(value: object) -> str:
    """Return a value as the file might spell it, cut to fit in a message."""
    text = printable(value if isinstance(value, str) else json.dumps(value, default=str, skipkeys=True))
    text = " ".join(text.split())
    return text if len(text) <= _LONGEST_SHOWN else text[: _LONGEST_SHOWN - 3] + "..."


def _as_number(value: Any) -> float:
    with suppress(ValueError, TypeError, OverflowError):
        return math.nan if isinstance(value, bool) else float(value)
    return math.nan
