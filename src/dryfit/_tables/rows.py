"""A row of a user's table, whose columns may be spelled in many ways."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from dryfit._base.errors import DryfitError
from dryfit._tables.numbers import number_in

MAX_COLUMNS = 1000
BLANKS = ("", "-", "–", "—", "n/a", "na", "null", "none", "#n/a")


@lru_cache(4 * MAX_COLUMNS)
def column_key(name: str) -> str:
    """Headers differ in case and in how they join words."""
    return re.sub(r"[\s_-]+", "", name.lower())


def column_keys(*names: str) -> frozenset[str]:
    return frozenset(map(column_key, names))


COUNT_KEYS = column_keys("gpus", "num_gpu", "num_gpus", "n_gpus", "#gpus", "gpu_count", "count", "quantity", "qty")


@lru_cache(4 * MAX_COLUMNS)
def without_unit(name: str) -> str:
    """The key of a column such as "Price (USD)" or "memory.used [MiB]"."""
    return column_key(re.sub(r"[(\[][^()\[\]]{0,20}[)\]]\s*$", "", name))


@dataclass
class Row:
    """`cells` go by the header as written. `decimal_mark` is None where the file does not show which it uses."""

    place: str
    cells: dict[str, Any]
    decimal_mark: str | None = "."

    def __post_init__(self) -> None:
        self._by_key = {column_key(name): value for name, value in self.cells.items()}

    def named(self, keys: Collection[str]) -> list[str]:
        """The columns with these keys, whatever unit they state."""
        return [name for name in self.cells if without_unit(name) in keys]

    def has(self, *columns: str) -> bool:
        return any(column_key(column) in self._by_key for column in columns)

    def text(self, *columns: str) -> str:
        """From the first of these columns that has a value."""
        values = (self._by_key.get(column_key(column)) for column in columns)
        return next((text for value in values if value is not None and (text := str(value).strip())), "")

    def number(self, *columns: str) -> float | None:
        """None for a blank."""
        written = self.text(*columns)
        try:
            return None if written.lower() in BLANKS else number_in(written, self.decimal_mark)
        except ValueError as error:
            raise self.fault(f"{columns[0]} {error}") from None

    def fault(self, reason: str) -> DryfitError:
        return DryfitError(f"{self.place}: {reason}. Correct it.")


def has_figures(rows: list[Row], column: str) -> bool:
    """As against remarks or names. A figure need not be one that can be read."""
    return any(re.match(r"[~≈<>$+-]? ?\.?\d", row.text(column)) for row in rows)
