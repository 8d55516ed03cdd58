"""Reads a table in CSV of any usual dialect, Markdown or JSON, with or without a title above it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator

from dryfit._base.errors import DryfitError
from dryfit._tables.json_file import json_in
from dryfit._tables.numbers import decimal_mark
from dryfit._tables.rows import MAX_COLUMNS, Row, column_key, column_keys, without_unit
from dryfit._tables.surrounding_text import holds_json, without_fences

MAX_LINES = 2_000_000
DELIMITERS = ",;\t|"
_SUMMARY_ROW = re.compile(
    r"((grand )?totals?|sum|average|avg|mean|median|min(imum)?|max(imum)?|peak|std(ev)?):?", re.IGNORECASE
)
_MARKDOWN_RULE = re.compile(r":?-{2,}:?")
_FIGURE_CELL = re.compile(
    r'(^|[,;\t|]) {0,40}"?\$?\d[\d.]{0,40} ?([kmg]i?b)?"? {0,40}($|[,;\t|])|^ *\d+ +\d', re.IGNORECASE
)
_TITLE_LINES = 200


def check_length(path: object, text: str) -> None:
    if text.count("\n") > MAX_LINES:
        raise DryfitError(f"{path} is over the limit of {MAX_LINES:,} lines. Give a part of it.")


def possible_headers(text: str) -> Iterator[set[str]]:
    """Yield the normalized column names of each early line that could be the header, or of a JSON file."""
    head = text[: 2**18]
    if holds_json(head):
        yield set(map(without_unit, re.findall(r'"([^"\n]{1,200})"\s*:', head)))
        return
    for line in head.split("\n")[:_TITLE_LINES]:
        yield {without_unit(cell.strip(' "')[:200]) for cell in re.split(f"[{DELIMITERS}]", line)[:MAX_COLUMNS]}


def rows_under(path: object, text: str, name_columns: Collection[str]) -> list[Row]:
    """Return the rows under a header that has one of `name_columns`, and raise if there are none."""
    wanted = column_keys(*name_columns)
    rows = rows_in(path, text, lambda name: column_key(name) in wanted)
    if not rows:
        raise DryfitError(f"{path} has no rows under a header with the column {' or '.join(name_columns)}. Add them.")
    return rows


def rows_in(path: object, text: str, is_wanted: Callable[[str], object], delimiters: str = DELIMITERS) -> list[Row]:
    """Return the data rows under a header with a column that `is_wanted`, without rows of totals."""
    check_length(path, text)
    rows = _json_rows(path, text) if holds_json(text) else _csv_rows(path, text, is_wanted, delimiters)
    return [row for row in rows if not _SUMMARY_ROW.fullmatch(next(filter(None, map(row.text, row.cells)), ""))]


def _json_rows(path: object, text: str) -> list[Row]:
    content = json_in(path, text)
    if not isinstance(content, list) or not all(isinstance(item, dict) for item in content):
        raise DryfitError(f"{path} must hold a JSON list with one object for each row.")
    _check_header(path, list({name: None for item in content for name in item}))
    return [Row(f"{path}, entry {number}", item) for number, item in enumerate(content, start=1)]


def _check_header(path: object, names: list[str]) -> None:
    if len(names) > MAX_COLUMNS:
        raise DryfitError(f"{path} is over the limit of {MAX_COLUMNS:,} columns. Check that it is the right file.")
    counts = Counter(column_key(name) for name in names if name)
    if repeated := next((name for name in names if counts[column_key(name)] > 1), None):
        raise DryfitError(f"{path} has two columns named {repeated}. Remove or rename one.")


def _header_of(lines: list[str], is_wanted: Callable[[str], object], delimiters: str) -> tuple[int, str] | None:
    """Return the header's line index and delimiter, or None.

    A title may contain a wanted word too, so the header is the last match before the first number.
    """
    found = None
    for index, line in enumerate(lines):
        if found and _FIGURE_CELL.search(line):
            break
        for delimiter in delimiters:
            cells = [cell.strip(' "#') for cell in line.split(delimiter)] if delimiter in line else []
            if any(cells[1:]) and any(map(is_wanted, cells[:MAX_COLUMNS])):
                found = index, delimiter
                break
    return found


def _csv_rows(path: object, text: str, is_wanted: Callable[[str], object], delimiters: str) -> list[Row]:
    lines = without_fences(text).split("\n")
    found = _header_of(lines, is_wanted, delimiters)
    if found is None:
        return []
    above, delimiter = found
    lines[above] = re.sub(r"^# (?=\w)", "", lines[above])  # as numpy writes a header
    reader = csv.reader(io.StringIO("\n".join(lines[above:])), delimiter=delimiter, skipinitialspace=True)
    try:
        header = next(reader)
        numbered = [(above + reader.line_num, cells) for cells in reader if cells != header]
    except csv.Error as error:
        raise DryfitError(f"{path}, line {above + reader.line_num}: {error}. Correct it.") from error
    names = [name.strip() for name in header]
    _check_header(path, names)
    if other := next((number for number, cells in numbered if _has_other_delimiter(cells, len(names))), None):
        raise DryfitError(
            f"{path}, line {other}: its cells are not separated by {delimiter!r} as the header's are. Correct it."
        )
    numbered = [(number, cells) for number, cells in numbered if _holds_data(cells)]
    mark = decimal_mark((cell.strip() for _, cells in numbered for cell in cells), "." if delimiter in ", " else None)
    rows = []
    for number, cells in numbered:
        row = Row(
            f"{path}, line {number}", {name: cell for name, cell in zip(names, cells, strict=False) if name}, mark
        )
        is_cut = number == len(lines) and any(names[len(cells) :])  # a last line with no end
        if is_cut or any(map(str.strip, cells[len(names) :])):
            raise row.fault(f"it has {len(cells)} cells under a header of {len(names)}")
        rows.append(row)
    return rows


def _has_other_delimiter(cells: list[str], columns: int) -> bool:
    return (
        len(cells) == 1
        and bool(_FIGURE_CELL.search(cells[0]))
        and len(re.split(f"[{DELIMITERS}]", cells[0])) == columns
    )


def is_comment(line: str) -> bool:
    """Return whether the line is a # comment, and not a spreadsheet error such as #DIV/0!."""
    return line.startswith("#") and not re.match(r"#(N/A|[A-Z/0]+[!?])", line)


def _holds_data(cells: list[str]) -> bool:
    """Return whether a row is data, and not a comment, a Markdown rule or a line without a delimiter."""
    filled = [cell for cell in map(str.strip, cells) if cell]
    return len(cells) > 1 and not is_comment(cells[0]) and not all(map(_MARKDOWN_RULE.fullmatch, filled))
