"""Reads a log of allocated memory, with one number a line. It may have a header, other columns or surrounding text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from dryfit._base.errors import DryfitError
from dryfit._tables import memory_columns
from dryfit._tables.figure_column import column_in, figure_in
from dryfit._tables.json_file import json_in
from dryfit._tables.memory_columns import UNIT_BYTES, names_memory, stated_unit
from dryfit._tables.numbers import decimal_mark, number_in
from dryfit._tables.surrounding_text import Line, holds_json, without_fences, without_line_numbers
from dryfit._tables.tables import DELIMITERS, check_length, rows_in

_MAX_MIB = 2**21  # no device has 2 TiB, so larger figures are bytes


@dataclass
class Samples:
    allocated_bytes: list[int]
    assumptions: list[str]
    warnings: list[str] = field(default_factory=list)
    steps: list[str] | None = None  # each sample's, where the file has a column for it


def memory_log_text(allocated_bytes: Sequence[int]) -> str:
    return "".join(f"{nbytes / 2**20}\n" for nbytes in allocated_bytes)


def parse_memory_log(path: object, text: str) -> Samples | None:
    """Parse a memory log, or return None if the text is not one."""
    check_length(path, text)
    if holds_json(text):
        content = json_in(path, text)
        if isinstance(content, list) and content and not any(isinstance(item, dict | list) for item in content):
            return _samples(path, [Line(number, str(item)) for number, item in enumerate(content, 1)], [], ".")
        return _from_table(path, text, []) if isinstance(content, list) else None
    given = without_fences(text).split("\n")
    lines = [Line(number, bare) for number, line in enumerate(given, 1) if (bare := line.strip(' \t",;|\xa0'))]
    if len(lines) == 1 and len(cells := re.split(r"[;\s]+|,(?=[^,]*\.)|, ", lines[0].text)) > 2:  # all in one row
        lines = [Line(lines[0].number, bare) for cell in cells if (bare := cell.strip(',"[]'))]
    lines, numbered = without_line_numbers(path, lines)
    titles = [line.text for line in takewhile(lambda line: not re.match(r"\d+([.,;\s]|$)", line.text), lines[:20])]
    samples = _from_column(path, lines, titles, is_web_page=bool(numbered))
    if samples is None and lines:
        kept = {line.number for line in lines}  # the others are left blank, so that messages give the right line
        table = "\n".join(line if number in kept else "" for number, line in enumerate(given, 1))
        samples = _from_table(path, table, titles)
    if samples and numbered and numbered - len(samples.allocated_bytes) not in (0, 1):  # one may be a header
        counts = f"{numbered:,} line numbers but {len(samples.allocated_bytes):,} values"
        samples.warnings.insert(0, f"It has {counts}, so the copy may be incomplete")
    return samples


def _from_table(path: object, text: str, titles: list[str]) -> Samples | None:
    rows = rows_in(path, text, names_memory, f"{DELIMITERS} ")
    column = memory_columns.memory_column(path, list(rows[0].cells)) if rows else None
    if column is None:
        return None
    memory_columns.check_one_device(path, rows)
    lines = [Line(int(row.place.rpartition(" ")[2]), row.text(column)) for row in rows]
    samples = _samples(path, lines, [column, rows[0].text("unit"), *titles[:-1]], rows[0].decimal_mark)
    samples.assumptions.insert(0, f"The column {column} is read")
    samples.steps = memory_columns.step_labels(rows)
    return samples


def _from_column(path: object, lines: list[Line], titles: list[str], is_web_page: bool) -> Samples | None:
    column = column_in(path, lines, is_web_page)
    if column is None:
        return None
    samples = _samples(path, column.lines, [column.heading, *titles], _mark_of(column.lines))
    if len(column.lines) < len(lines):
        first, last = column.lines[0].number, column.lines[-1].number
        samples.assumptions.insert(0, f"The figures on lines {first:,} to {last:,} are read")
    samples.warnings, samples.steps = column.warnings, column.steps
    return samples


def _mark_of(lines: list[Line]) -> str | None:
    """Infer the decimal mark. A point before three digits is taken as one only if every line has a point."""
    figures = [line.text.partition(" ")[0] for line in lines]
    return decimal_mark(figures, None if any(figure.isdigit() or "," in figure for figure in figures) else ".")


def _samples(path: object, lines: list[Line], headings: list[str], mark: str | None) -> Samples:
    """Convert the lines to bytes, using the unit of the first heading that states one."""
    values, units = [], []
    for number, text in lines:
        found = figure_in(text)
        try:
            values.append(number_in(found[1] if found else text, mark))
        except ValueError as error:
            raise DryfitError(f"{path}, line {number}: the memory {error}. Correct it.") from None
        units.append(found[2].lower() if found and found[2] else None)
    header = next(filter(stated_unit, headings), "")
    if usual := stated_unit(header):
        reason = f"in {usual}, as {header[:60]!r} says"
    elif max(values) > _MAX_MIB:
        usual, reason = "bytes", "bytes, since they are too large for MiB"
    else:
        usual, reason = "mib", "MiB; a header such as allocated_gib says otherwise"
    allocated = [round(value * UNIT_BYTES[unit or usual]) for value, unit in zip(values, units, strict=True)]
    return Samples(allocated, [] if all(units) else [f"The figures are {reason}"])
