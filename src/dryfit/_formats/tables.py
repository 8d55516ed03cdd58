"""Reads a table as people save it: CSV in any usual dialect, or JSON, with or without a title above it."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dryfit._record.errors import DryfitError, summarize

MAX_TABLE_BYTES = 64 * 2**20
_BLANKS = ("", "-", "–", "—", "n/a", "na", "null", "none", "#n/a")
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}
_SUMMARY_ROW = re.compile(r"((grand )?totals?|sum|average|mean):?", re.IGNORECASE)


def column_key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


@dataclass
class Row:
    """`cells` go by the header as written. `decimal_mark` is None where the file does not show which it uses."""

    place: str
    cells: dict[str, Any]
    decimal_mark: str | None = "."

    def __post_init__(self) -> None:
        self._by_key = {column_key(name): value for name, value in self.cells.items()}

    def text(self, *columns: str) -> str:
        """From the first of these columns that has a value."""
        values = (self._by_key.get(column_key(column)) for column in columns)
        return next((text for value in values if value is not None and (text := str(value).strip())), "")

    def number(self, *columns: str) -> float | None:
        """None for a blank. Every figure in these tables is zero or more."""
        written = self.text(*columns)
        if written.lower() in _BLANKS:
            return None
        text = re.sub(r"^(US)?\$|USD$|[\s'’]", "", written)
        mark = self.decimal_mark or ("," if "," in text else ".")
        if self.decimal_mark is None and any(pattern.fullmatch(text) for pattern in _GROUPED.values()):
            raise self.fault(f"{columns[0]} is {written}, where the mark may be for decimals or for thousands")
        if _GROUPED[mark].fullmatch(text):
            text = text.replace("." if mark == "," else ",", "")
        try:
            value = float(text.replace(mark, "."))
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and value >= 0):
            raise self.fault(f"{columns[0]} is {written!r}, which is not a number of zero or more")
        return value

    def fault(self, reason: str) -> DryfitError:
        return DryfitError(f"{self.place}: {reason}. Correct it.")


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        if Path(path).stat().st_size > MAX_TABLE_BYTES:
            raise DryfitError(f"{path} is over {MAX_TABLE_BYTES // 2**20} MiB, which is the limit for a table.")
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DryfitError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise DryfitError(f"{path} is not UTF-8 text. Save it as CSV or JSON in UTF-8.") from error


def json_object_in(path: object, text: str) -> tuple[Any, str]:
    """The first object, and the text after it. A title or a code fence around it is passed over."""
    start = re.search(r'\{\s*"', text)
    try:
        content, end = json.JSONDecoder().raw_decode(text, start.start() if start else 0)
    except (ValueError, RecursionError) as error:
        raise DryfitError(f"{path} is not valid JSON ({summarize(error)}). Correct it, or save it again.") from error
    return content, text[end:]


def read_table(path: str | os.PathLike[str], name_columns: Collection[str]) -> list[Row]:
    """The header is the first row that has one of `name_columns` among others."""
    text = re.sub(r"^```.*", "", read_text(path), flags=re.MULTILINE)  # as copied from a chat or a README
    start = re.search(r"^\s*(\[\s*[{\]]|\{\s*\")", text, re.MULTILINE)
    rows = _json_rows(path, text[start.start(1) :]) if start else _csv_rows(path, text, name_columns)
    rows = [row for row in rows if not _SUMMARY_ROW.fullmatch(next(filter(None, map(row.text, row.cells)), ""))]
    if not rows:
        raise DryfitError(f"{path} has no rows under a header with the column {' or '.join(name_columns)}. Add them.")
    return rows


def _json_rows(path: object, text: str) -> list[Row]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DryfitError(f"{path} is not valid JSON ({summarize(error)}). Correct it.") from error
    if not isinstance(content, list) or not all(isinstance(item, dict) for item in content):
        raise DryfitError(f"{path} must hold a JSON list with one object for each row.")
    return [Row(f"{path}, entry {number}", item) for number, item in enumerate(content, start=1)]


def _csv_rows(path: object, text: str, name_columns: Collection[str]) -> list[Row]:
    wanted = set(map(column_key, name_columns))
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            header = next((cells for cells in reader if len(cells) > 1 and wanted & set(map(column_key, cells))), None)
            lines = [(reader.line_num, cells) for cells in reader if any(map(str.strip, cells)) and cells != header]
        except csv.Error as error:
            raise DryfitError(f"{path}, line {reader.line_num}: {error}. Correct it.") from error
        if header is None:
            continue
        names = [name.strip() for name in header]
        keys = [column_key(name) for name in names if name]
        if repeated := next((key for key in keys if keys.count(key) > 1), None):
            raise DryfitError(f"{path} has two columns named {repeated}. Remove or rename one.")
        # A line without a delimiter is a remark, as is one that starts with "#".
        lines = [(number, cells) for number, cells in lines if len(cells) > 1 and not cells[0].startswith("#")]
        mark = _decimal_mark([cell.strip() for _, cells in lines for cell in cells], delimiter)
        rows = []
        for number, cells in lines:
            row = Row(f"{path}, line {number}", {n: cell for n, cell in zip(names, cells, strict=False) if n}, mark)
            if any(map(str.strip, cells[len(names) :])):
                raise row.fault(f"it has {len(cells)} cells under a header of {len(names)}")
            rows.append(row)
        return rows
    return []


def _decimal_mark(cells: list[str], delimiter: str) -> str | None:
    """Decided by the numbers that can be read only one way."""
    marks = {
        match[1]
        for cell in cells
        if (match := re.fullmatch(r"\$?[\d.,\s]*\d([.,])\d+", cell))
        and not re.fullmatch(r"\$?[1-9]\d{0,2}([.,]\d{3})+", cell)
    }
    return marks.pop() if len(marks) == 1 else "." if delimiter == "," and not marks else None
