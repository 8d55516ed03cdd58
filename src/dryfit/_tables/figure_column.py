"""Finds a memory log's single column of numbers among titles, labels and row indices."""

import re
from itertools import groupby, pairwise
from typing import NamedTuple

from dryfit._base.errors import DryfitError
from dryfit._tables.memory_columns import UNIT, as_steps, names_memory, names_step_or_layer
from dryfit._tables.rows import BLANKS
from dryfit._tables.surrounding_text import MIN_NUMBERED_LINES, Line
from dryfit._tables.tables import DELIMITERS, is_comment

_NUMBER = (
    r"[+-]?(?:\d{1,3}(?:[,.'\xa0\u202f]\d{3})+(?:[.,]\d+)?|\d*[.,]?\d+|\d+\.)(?:e[+-]?\d+)?|[+-]?(?:nan|inf|infinity)"
)
_VALUE = re.compile(rf"({_NUMBER}) ?({UNIT})?", re.IGNORECASE)
_NUMBERED = re.compile(r'(\d{1,12})"?(?:[\s;|:]+|,(?=[^,]*$) ?)"?(\S.*)')
_LABEL = re.compile(r"(step|iter|iteration) (?=\d)|[a-z _]{0,20}(alloc|mem)[a-z _]{0,20}[:=] ?", re.IGNORECASE)
_LONGEST_VALUE = 60  # characters

Runs = list[tuple[bool, list[Line]]]  # stretches of figures and of text, in turn


class Column(NamedTuple):
    """The lines of a log that hold its samples."""

    lines: list[Line]
    heading: str  # the text just above it
    steps: list[str] | None
    warnings: list[str]


def figure_in(text: str) -> re.Match[str] | None:
    """Match a number with an optional unit. Group 1 is the number, and group 2 the unit."""
    return _VALUE.fullmatch(text) if len(text) <= _LONGEST_VALUE else None


def column_in(path: object, given: list[Line], is_web_page: bool) -> Column | None:
    """Return the log's column of samples, or None unless each line is one number after an optional index."""
    lines, counts = _without_indices(path, _without_labels(given))
    if len(lines) > 1 and lines[0].text == "0" and (counts or "." in lines[1].text):
        lines = lines[1:]  # pandas' name for a column that has none
    runs = _runs_of(lines)
    lengths = {index: len(run) for index, (are_figures, run) in enumerate(runs) if are_figures}
    if not lengths:
        return None
    longest = max(lengths, key=lengths.__getitem__)
    body, above = runs[longest][1], runs[longest - 1][1][-1] if longest else Line(0, "")
    if _is_table_header(above.text, body[0].text, bool(counts)):
        return None
    _check_unbroken(path, runs, longest, is_web_page)
    warnings = [
        f"Line {number:,}, {text[:40]!r}, is passed over, but may be a damaged sample"
        for number, text in (above, *(run[0] for _, run in runs[longest + 1 : longest + 2]))
        if text and not is_web_page and _may_be_a_sample(text)
    ]
    return Column(body, above.text, as_steps([counts.get(line.number, "") for line in body]), warnings)


def _runs_of(lines: list[Line]) -> Runs:
    """Group the lines into alternating runs of numbers and text. Return [] unless most later lines are numbers."""
    later = [figure_in(line.text) for line in lines[len(lines) // 2 :][:1000]]
    if 2 * sum(map(bool, later)) <= len(later):
        return []
    have_units = 2 * sum(bool(found and found[2]) for found in later) > len(later)  # else "36 kB" is a page's text

    def is_figure(line: Line) -> bool:
        found = figure_in(line.text)
        return found is not None and (have_units or not found[2])

    first = next((index for index, line in enumerate(lines) if is_figure(line)), 0)
    header = lines[first - 1].text if first else None  # which may be a remark, as numpy's is, and may be repeated
    lines = lines[:first] + [line for line in lines[first:] if line.text != header and not is_comment(line.text)]
    return [(are_figures, list(run)) for are_figures, run in groupby(lines, is_figure)]


def _check_unbroken(path: object, runs: Runs, longest: int, is_web_page: bool) -> None:
    """Raise if text interrupts the samples. A web page's stray numbers, such as its stars, are allowed."""
    for index, (are_figures, run) in enumerate(runs):
        if are_figures and index != longest:
            (number, stray), *more = runs[min(index, longest) + 1][1]
            is_far_above = index < longest and (len(runs[longest - 1][1]) > 2 or len(more) > 1)
            if len(run) > 2 or not (is_web_page or is_far_above):
                raise DryfitError(
                    f"{path}, line {number}: {stray[:40]!r} stands among the numbers. Remove or correct it."
                )


def _is_table_header(line: str, first_row: str, has_counts: bool) -> bool:
    """Return whether the line is a two-column header such as "step,loss", and not a title with a comma."""
    cells = [cell.strip(' "') for cell in re.split(f"[{DELIMITERS}]", line.lstrip("# "))]
    cells = cells[0].split() if len(cells) == 1 and has_counts else cells
    if len(cells) != 2 or " " in cells[0] or cells[1].lower() == "value" or not (has_counts or "," in first_row):
        return False
    return names_step_or_layer(cells[0]) or (names_memory(cells[1]) and (has_counts or names_memory(cells[0])))


def _may_be_a_sample(text: str) -> bool:
    return (
        text.lower() in BLANKS
        or (text[0] == "#" and not is_comment(text))
        or 3 * sum(map(str.isdigit, text)) > len(text)
    )


def _without_labels(lines: list[Line]) -> list[Line]:
    """Strip a repeated prefix such as "Allocated: " or "step " from the lines."""
    label = _LABEL.match(lines[-1].text) if lines else None
    return [Line(line.number, line.text.removeprefix(label[0])) for line in lines] if label else lines


def _without_indices(path: object, lines: list[Line]) -> tuple[list[Line], dict[int, str]]:
    """Strip a leading column of row or step numbers, and also return those numbers by line."""
    found = [
        (line, x) for line in lines if (x := _NUMBERED.fullmatch(line.text[: 2 * _LONGEST_VALUE])) and figure_in(x[2])
    ]
    rises = [int(later[1]) - int(earlier[1]) for (_, earlier), (_, later) in pairwise(found)]
    may_be_one_number = all(re.fullmatch(r"\d+,\d+", line.text) for line, _ in found)
    counts_rows = len(set(rises)) == 1 and rises[0] > 0
    counts_rows = counts_rows and (not may_be_one_number or int(found[0][1][1]) <= rises[0])  # else it is a steady leak
    counts_steps = set(rises) == {0, 1} and int(found[0][1][1]) <= 1 and sum(rises) > (1 if may_be_one_number else 0)
    if not (counts_rows or counts_steps) or len(found) < len(lines) // 2:
        return lines, {}
    if may_be_one_number and len(found) < MIN_NUMBERED_LINES:
        if len(found) == len(lines):
            raise DryfitError(f"{path}: {lines[0].text} may be a count and a figure, or one number. Add a header.")
        return lines, {}
    values = {line.number: x[2] for line, x in found}
    counts = {line.number: x[1] for line, x in found}
    return [Line(line.number, values.get(line.number, line.text)) for line in lines], counts
