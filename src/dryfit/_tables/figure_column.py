"""Finds a memory log's one column of figures among its titles, labels and counts."""

import re
from itertools import groupby, pairwise
from typing import NamedTuple

from dryfit._base.errors import DryfitError
from dryfit._tables.memory_columns import UNIT, as_steps, names_memory, names_place_in_run
from dryfit._tables.rows import BLANKS
from dryfit._tables.surrounding_text import SURE_COUNT, Line
from dryfit._tables.tables import DELIMITERS, is_remark

_NUMBER = (
    r"[+-]?(?:\d{1,3}(?:[,.'\xa0\u202f]\d{3})+(?:[.,]\d+)?|\d*[.,]?\d+|\d+\.)(?:e[+-]?\d+)?|[+-]?(?:nan|inf|infinity)"
)
_VALUE = re.compile(rf"({_NUMBER}) ?({UNIT})?", re.IGNORECASE)
_NUMBERED = re.compile(r'(\d{1,12})"?(?:[\s;|:]+|,(?=[^,]*$) ?)"?(\S.*)')
_LABEL = re.compile(r"(step|iter|iteration) (?=\d)|[a-z _]{0,20}(alloc|mem)[a-z _]{0,20}[:=] ?", re.IGNORECASE)
_LONGEST_VALUE = 60  # characters

Runs = list[tuple[bool, list[Line]]]  # stretches of figures and of text, in turn


class Column(NamedTuple):
    lines: list[Line]
    heading: str  # the text just above it
    steps: list[str] | None
    warnings: list[str]


def figure_in(text: str) -> re.Match[str] | None:
    """Its groups are the number and any unit."""
    return _VALUE.fullmatch(text) if len(text) <= _LONGEST_VALUE else None


def column_in(path: object, given: list[Line], is_web_page: bool) -> Column | None:
    """None where the lines are not single figures, with or without a count before each."""
    lines, counts = _without_counts(path, _without_labels(given))
    if len(lines) > 1 and lines[0].text == "0" and (counts or "." in lines[1].text):
        lines = lines[1:]  # pandas' name for a column that has none
    runs = _runs_of(lines)
    if not any(are_figures for are_figures, _ in runs):
        return None
    longest = max(range(len(runs)), key=lambda index: runs[index][0] * len(runs[index][1]))
    body, above = runs[longest][1], runs[longest - 1][1][-1] if longest else Line(0, "")
    if _heads_columns(above.text, body[0].text, bool(counts)):
        return None
    _check_unbroken(path, runs, longest, is_web_page)
    warnings = [
        f"Line {number:,}, {text[:40]!r}, is passed over, but may be a damaged sample"
        for number, text in (above, *(run[0] for _, run in runs[longest + 1 : longest + 2]))
        if text and not is_web_page and _may_be_a_sample(text)
    ]
    return Column(body, above.text, as_steps([counts.get(line.number, "") for line in body]), warnings)


def _runs_of(lines: list[Line]) -> Runs:
    """Empty unless most of the later lines are figures."""
    later = [figure_in(line.text) for line in lines[len(lines) // 2 :][:1000]]
    if 2 * sum(map(bool, later)) <= len(later):
        return []
    have_units = 2 * sum(bool(found and found[2]) for found in later) > len(later)  # else "36 kB" is a page's text

    def is_figure(line: Line) -> bool:
        found = figure_in(line.text)
        return found is not None and (have_units or not found[2])

    first = next((index for index, line in enumerate(lines) if is_figure(line)), 0)
    header = lines[first - 1].text if first else None  # which may be a remark, as numpy's is, and may be repeated
    lines = lines[:first] + [line for line in lines[first:] if line.text != header and not is_remark(line.text)]
    return [(are_figures, list(run)) for are_figures, run in groupby(lines, is_figure)]


def _check_unbroken(path: object, runs: Runs, longest: int, is_web_page: bool) -> None:
    """A page's text has a lone number here and there, such as its stars. Any others may be samples."""
    for index, (are_figures, run) in enumerate(runs):
        if are_figures and index != longest:
            (number, stray), *more = runs[min(index, longest) + 1][1]
            is_far_above = index < longest and (len(runs[longest - 1][1]) > 2 or len(more) > 1)
            if len(run) > 2 or not (is_web_page or is_far_above):
                raise DryfitError(
                    f"{path}, line {number}: {stray[:40]!r} stands among the numbers. Remove or correct it."
                )


def _heads_columns(line: str, first_row: str, has_counts: bool) -> bool:
    """As "step,loss" and "allocated,reserved" do, and a title with a comma in it does not."""
    cells = [cell.strip(' "') for cell in re.split(f"[{DELIMITERS}]", line.lstrip("# "))]
    cells = cells[0].split() if len(cells) == 1 and has_counts else cells
    if len(cells) != 2 or " " in cells[0] or cells[1].lower() == "value" or not (has_counts or "," in first_row):
        return False
    return names_place_in_run(cells[0]) or (names_memory(cells[1]) and (has_counts or names_memory(cells[0])))


def _may_be_a_sample(text: str) -> bool:
    return (
        text.lower() in BLANKS
        or (text[0] == "#" and not is_remark(text))
        or 3 * sum(map(str.isdigit, text)) > len(text)
    )


def _without_labels(lines: list[Line]) -> list[Line]:
    """As a loop prints them: "Allocated: 234 MB", or "step 7: 234 MB"."""
    label = _LABEL.match(lines[-1].text) if lines else None
    return [Line(line.number, line.text.removeprefix(label[0])) for line in lines] if label else lines


def _without_counts(path: object, lines: list[Line]) -> tuple[list[Line], dict[int, str]]:
    """A first column that counts the rows, as pandas and editors add it, or the steps. The counts go by line."""
    found = [
        (line, x) for line in lines if (x := _NUMBERED.fullmatch(line.text[: 2 * _LONGEST_VALUE])) and figure_in(x[2])
    ]
    rises = [int(later[1]) - int(earlier[1]) for (_, earlier), (_, later) in pairwise(found)]
    may_be_one_number = all(re.fullmatch(r"\d+,\d+", line.text) for line, _ in found)
    counts_rows = len(set(rises)) == 1 and rises[0] > 0
    counts_rows = counts_rows and (not may_be_one_number or int(found[0][1][1]) <= rises[0])  # else it is a steady leak
    counts_steps = set(rises) == {0, 1} and int(found[0][1][1]) <= 1 and sum(rises) > may_be_one_number
    if not (counts_rows or counts_steps) or len(found) < len(lines) // 2:
        return lines, {}
    if may_be_one_number and len(found) < SURE_COUNT:
        if len(found) == len(lines):
            raise DryfitError(f"{path}: {lines[0].text} may be a count and a figure, or one number. Add a header.")
        return lines, {}
    values = {line.number: x[2] for line, x in found}
    counts = {line.number: x[1] for line, x in found}
    return [Line(line.number, values.get(line.number, line.text)) for line in lines], counts
