"""A log of allocated memory: MiB, a number a line. It may have a header, other columns, or a web page around it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise, takewhile

from dryfit._formats import memory_columns
from dryfit._formats.json_file import holds_json, json_in
from dryfit._formats.line_numbers import SURE_COUNT, Line, without_line_numbers
from dryfit._formats.memory_columns import UNIT, UNIT_BYTES, names_memory, names_place_in_run, stated_unit
from dryfit._formats.numbers import decimal_mark, number_in
from dryfit._formats.tables import BLANKS, DELIMITERS, check_length, is_remark, rows_in
from dryfit._formats.text_file import without_fences
from dryfit._record.errors import DryfitError

_NUMBER = (
    r"[+-]?(?:\d{1,3}(?:[,.'\xa0\u202f]\d{3})+(?:[.,]\d+)?|\d*[.,]?\d+|\d+\.)(?:e[+-]?\d+)?|[+-]?(?:nan|inf|infinity)"
)
_VALUE = re.compile(rf"({_NUMBER}) ?({UNIT})?", re.IGNORECASE)
_NUMBERED = re.compile(r'(\d{1,12})"?(?:[\s;|:]+|,(?=[^,]*$) ?)"?(\S.*)')
_LABEL = re.compile(r"(step|iter|iteration) (?=\d)|[a-z _]{0,20}(alloc|mem)[a-z _]{0,20}[:=] ?", re.IGNORECASE)
_LONGEST_VALUE = 60  # characters
_MOST_MIB = 2**21  # no device has 2 TiB, so larger figures are bytes


@dataclass
class Samples:
    allocated_bytes: list[int]
    assumptions: list[str]
    warnings: list[str] = field(default_factory=list)
    steps: list[str] | None = None  # each sample's, where the file has a column for it


def memory_log_text(allocated_bytes: Sequence[int]) -> str:
    return "".join(f"{nbytes / 2**20}\n" for nbytes in allocated_bytes)


def parse_memory_log(path: object, text: str) -> Samples | None:
    """None if it is no such log."""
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
        samples = _from_table(path, "\n".join(line * (number in kept) for number, line in enumerate(given, 1)), titles)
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


def _value(text: str) -> re.Match[str] | None:
    return _VALUE.fullmatch(text) if len(text) <= _LONGEST_VALUE else None


def _from_column(path: object, given: list[Line], titles: list[str], is_web_page: bool) -> Samples | None:
    """None where the lines are not single figures, with or without a count before each."""
    lines, counts = _without_counts(path, _without_labels(given))
    later = [_value(line.text) for line in lines[len(lines) // 2 :][:1000]]
    if 2 * sum(map(bool, later)) <= len(later):
        return None
    have_units = 2 * sum(bool(found and found[2]) for found in later) > len(later)  # else "36 kB" is a page's text
    if len(lines) > 1 and lines[0].text == "0" and (counts or "." in lines[1].text):
        lines = lines[1:]  # pandas' name for a column that has none
    first = next((index for index, line in enumerate(lines) if _value(line.text)), 0)
    header = lines[first - 1].text if first else None  # which may be a remark, as numpy's is, and may be repeated
    lines = lines[:first] + [line for line in lines[first:] if line.text != header and not is_remark(line.text)]

    def is_value(line: Line) -> bool:
        found = _value(line.text)
        return found is not None and (have_units or not found[2])

    runs = [(is_values, list(run)) for is_values, run in groupby(lines, is_value)]
    longest = max(range(len(runs)), key=lambda index: runs[index][0] * len(runs[index][1]))
    body, neighbours = runs[longest][1], [run[0] for _, run in runs[longest + 1 : longest + 2]]
    above = runs[longest - 1][1][-1] if longest else Line(0, "")
    if not runs[longest][0] or _heads_columns(above.text, body[0].text, bool(counts)):
        return None
    for index, (is_values, run) in enumerate(runs):
        if not is_values or index == longest:
            continue
        between = [line for _, other in runs[min(index, longest) + 1 : max(index, longest)] for line in other]
        if len(run) > 2 or not (is_web_page or (index < longest and len(between) > 2)):  # a page has stars and forks
            number, stray = between[0]
            raise DryfitError(f"{path}, line {number}: {stray[:40]!r} stands among the numbers. Remove or correct it.")
    samples = _samples(path, body, [above.text, *titles], _mark_of(body))
    if len(body) < len(given):
        samples.assumptions.insert(0, f"The figures on lines {body[0].number:,} to {body[-1].number:,} are read")
    samples.warnings += [
        f"Line {number:,}, {text[:40]!r}, is passed over, but may be a damaged sample"
        for number, text in (above, *neighbours)
        if text and not is_web_page and _may_be_a_sample(text)
    ]
    labels = [counts.get(line.number, "") for line in body]
    samples.steps = labels if all(labels) and len(set(labels)) < len(labels) else None
    return samples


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
        (line, x) for line in lines if (x := _NUMBERED.fullmatch(line.text[: 2 * _LONGEST_VALUE])) and _value(x[2])
    ]
    rises = [int(later[1]) - int(earlier[1]) for (_, earlier), (_, later) in pairwise(found)]
    may_be_one_number = all(re.fullmatch(r"\d+,\d+", line.text) for line, _ in found)
    counts_rows = len(set(rises)) == 1 and rises[0] > 0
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


def _mark_of(lines: list[Line]) -> str | None:
    """A point before three digits in every line is a fixed format. In some lines only, it may group thousands."""
    figures = [line.text.partition(" ")[0] for line in lines]
    return decimal_mark(figures, None if any(figure.isdigit() or "," in figure for figure in figures) else ".")


def _samples(path: object, lines: list[Line], headings: list[str], mark: str | None) -> Samples:
    """The first of the `headings` that states a unit gives it."""
    values, units = [], []
    for number, text in lines:
        found = _value(text)
        try:
            values.append(number_in(found[1] if found else text, mark))
        except ValueError as error:
            raise DryfitError(f"{path}, line {number}: the memory {error}. Correct it.") from None
        units.append(found[2].lower() if found and found[2] else None)
    header = next(filter(stated_unit, headings), "")
    if usual := stated_unit(header):
        reason = f"in {usual}, as {header[:60]!r} says"
    elif max(values) > _MOST_MIB:
        usual, reason = "bytes", "bytes, since they are too large for MiB"
    else:
        usual, reason = "mib", "MiB; a header such as allocated_gib says otherwise"
    allocated = [round(value * UNIT_BYTES[unit or usual]) for value, unit in zip(values, units, strict=True)]
    return Samples(allocated, [f"The figures are {reason}"] * (not all(units)))
