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
    """Normalize a column name by dropping case, spaces, underscores and hyphens."""
    return re.sub(r"[\s_-]+", "", name.lower())


def column_keys(*names: str) -> frozenset[str]:
    return frozenset(map(column_key, names))


COUNT_KEYS = column_keys("gpus", "num_gpu", "num_gpus", "n_gpus", "#gpus", "gpu_count", "count", "quantity", "qty")


@lru_cache(4 * MAX_COLUMNS)
def without_unit(name: str) -> str:
    """Normalize a column name and drop its unit, as in "Price (USD)" or "memory.used [MiB]"."""
    return column_key(re.sub(r"[(\[][^()\[\]]{0,20}[)\]]\s*$", "", name))


@dataclass
class Row:
    """One row of a table, with `cells` keyed by the header as written. `decimal_mark` is None if it is unknown."""

    place: str
    cells: dict[str, Any]
    decimal_mark: str | None = "."

    def __post_init__(self) -> None:
        self._by_key = {column_key(name): value for name, value in self.cells.items()}

    def named(self, keys: Collection[str]) -> list[str]:
        """Return the columns whose normalized names, without units, are among `keys`."""
        return [name for name in self.cells if without_unit(name) in keys]

    def has(self, *columns: str) -> bool:
        return any(column_key(column) in self._by_key for column in columns)

    def text(self, *columns: str) -> str:
        """Return the first non-empty cell among these columns, or ""."""
        values = (self._by_key.get(column_key(column)) for column in columns)
        return next((text for value in values if value is not None and (text := str(value).strip())), "")

    def number(self, *columns: str) -> float | None:
        """Return the first non-empty cell among these columns as a number, or None for a blank."""
        written = self.text(*columns)
        try:
            return None if written.lower() in BLANKS else number_in(written, self.decimal_mark)
        except ValueError as error:
            raise self.fault(f"{columns[0]} {error}") from None

    def fault(self, reason: str) -> DryfitError:
        return DryfitError(f"{self.place}: {reason}. Correct it.")


def has_figures(rows: list[Row], column: str) -> bool:
    """Return whether any cell of the column starts like a number, even one that cannot be parsed."""
    return any(re.match(r"[~≈<>$+-]? ?\.?\d", row.text(column)) for row in rows)
