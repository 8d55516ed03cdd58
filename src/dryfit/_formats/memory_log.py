"""A log of allocated memory: MiB, a number a line. It may have a header, other columns, or a web page around it."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from dryfit._formats.json_file import holds_json, json_in
from dryfit._formats.numbers import decimal_mark, number_in
from dryfit._formats.tables import BLANKS, Row, check_length, column_key, is_remark, rows_in
from dryfit._formats.text_file import without_fences
from dryfit._record.errors import DryfitError

# torch's own tools, and most scripts, divide by powers of two whatever they call the result.
_UNIT_BYTES = {"b": 1, "bytes": 1, "kb": 2**10, "kib": 2**10, "mb": 2**20, "mib": 2**20, "gb": 2**30, "gib": 2**30}
_UNIT = r"(?<![a-z])(bytes|[kmg]i?b|b)(?![a-z])"
_COLUMN = re.compile(rf"(?<![a-z])(alloc|mem|vram|used|{_UNIT})", re.IGNORECASE)
_SURE_COLUMN = re.compile(r"alloc|used", re.IGNORECASE)
_OTHER_COLUMN = re.compile(r"reserved|cached|max|peak|free|total|util", re.IGNORECASE)
_VALUE = re.compile(
    rf"([+-]?(?:[\d.,]+(?: \d{{3}}[\d.,]*)*(?:e[+-]?\d+)?|nan|inf|infinity)) ?(?:{_UNIT})?", re.IGNORECASE
)
_NUMBERED = re.compile(r"(\d{1,9})\"?[\s,;|:]+\"?(\S.*)")
_MOST_MIB = 2**21  # no device has 2 TiB, so larger figures are bytes
_SURE_COUNT = 10  # lines that count up, which measurements would not do by chance


class Samples(NamedTuple):
    allocated_bytes: list[int]
    steps: list[str] | None  # each sample's, where the file has a column for it
    assumptions: list[str]
    warnings: list[str]


class _Line(NamedTuple):
    number: int
    text: str


def memory_log_text(allocated_bytes: Sequence[int]) -> str:
    return "".join(f"{nbytes / 2**20}\n" for nbytes in allocated_bytes)


def parse_memory_log(path: object, text: str) -> Samples | None:
    """None if it is no such log."""
    check_length(path, text)
    if holds_json(text):
        content = json_in(path, text)
        if isinstance(content, list) and content and not any(isinstance(item, dict | list) for item in content):
            return _from_lines(path, [_Line(n, str(item)) for n, item in enumerate(content, 1)], [], "", ".")
        return _from_table(path, text) if isinstance(content, list) else None
    stripped = (line.strip(' \t",;|\xa0') for line in without_fences(text).split("\n"))
    lines = [_Line(number, line) for number, line in enumerate(stripped, 1) if line]
    if len(lines) == 1 and len(cells := re.split(r"[;\s]+|,\s+|,(?=[^,]*\.)", lines[0].text)) > 2:  # in one row
        lines = [_Line(lines[0].number, cell.strip(',"')) for cell in cells]
    return _from_column(path, lines) if _is_one_column(lines) else _from_table(path, text)


def _is_one_column(lines: list[_Line]) -> bool:
    """By the later lines, past any title."""
    later = _without_row_numbers(lines[len(lines) // 2 :][:1000])
    values = [line for line in later if _VALUE.fullmatch(line.text) and not re.search(r"\.\d*,\d*\.|,\d*,", line.text)]
    return 2 * len(values) > len(later) and not any(_is_header(line.text) for line in lines[:200])


def _is_header(line: str) -> bool:
    cells = [cell for cell in re.split(r"[,;\t|]", line) if cell.strip()]
    return len(cells) > 1 and max(map(len, cells)) < 30 and any(map(_is_column, cells))


def _is_column(name: str) -> bool:
    return len(name.split()) <= 4 and bool(_COLUMN.search(name)) and not re.search(r"^\s*\d|\.(csv|txt)\b", name)


def _from_table(path: object, text: str) -> Samples | None:
    rows = rows_in(path, text, _is_column)
    columns = [name for name in (rows[0].cells if rows else ()) if _is_column(name)]
    if not columns or (len(rows[0].cells) > 3 and not any(map(_SURE_COLUMN.search, columns))):
        return None  # a wider table of cards or machines may have a column of memory too
    likely = [name for name in columns if not _OTHER_COLUMN.search(name)] or columns
    likely = [name for name in likely if "alloc" in name.lower()] or likely
    if len(likely) > 1:
        raise DryfitError(f"{path} has memory in {' and '.join(likely[:3])}. Keep one, or name it allocated_mib.")
    devices = {row.text("device", "gpu", "rank", "gpu_id") for row in rows}
    if len(devices) > 1:
        raise DryfitError(f"{path} mixes the memory of {len(devices)} devices. Keep the rows of one.")
    lines = [_Line(int(row.place.rpartition(" ")[2]), row.text(likely[0])) for row in rows]
    assumptions = [f"The column {likely[0]} is read"] * (len(columns) > 1)
    samples = _from_lines(path, lines, assumptions, likely[0], rows[0].decimal_mark)
    return samples._replace(steps=_steps(rows))


def _steps(rows: list[Row]) -> list[str] | None:
    """A column that differs in every row only numbers the samples, whatever it is called."""
    column = next((name for name in rows[0].cells if column_key(name) in ("step", "iteration", "iter")), None)
    steps = [row.text(column) for row in rows] if column else []
    return steps if all(steps) and len(set(steps)) < len(steps) else None


def _without_row_numbers(lines: list[_Line]) -> list[_Line]:
    """A first column that counts up, as pandas, spreadsheets and editors add it."""
    found = [
        (line, match) for line in lines if (match := _NUMBERED.fullmatch(line.text)) and _VALUE.fullmatch(match[2])
    ]
    is_counting = all(int(match[1]) == int(found[0][1][1]) + index for index, (_, match) in enumerate(found))
    may_be_one_number = all(re.fullmatch(r"\d+,\d+", line.text) for line, _ in found)
    if not is_counting or len(found) < max(_SURE_COUNT if may_be_one_number else 2, len(lines) // 2):
        return lines
    values = {line.number: match[2] for line, match in found}
    return [_Line(line.number, values.get(line.number, line.text)) for line in lines]


def _from_column(path: object, lines: list[_Line]) -> Samples | None:
    given = [line for line in lines if not is_remark(line.text)]
    lines = _without_row_numbers(given)
    is_numbered = lines is not given
    if len(lines) > 1 and lines[0].text == "0" and (is_numbered or "." in lines[1].text):
        lines[0] = _Line(lines[0].number, "")  # pandas' name for a column that has none
    runs = [(key, list(run)) for key, run in groupby(lines, lambda line: bool(_VALUE.fullmatch(line.text)))]
    longest = max(range(len(runs)), key=lambda index: runs[index][0] * len(runs[index][1]))
    body, warnings = _without_gutter(path, runs[longest][1])
    is_web_page = len(body) < len(runs[longest][1])  # whose furniture has numbers too: stars, forks
    for index, (is_numbers, run) in enumerate(runs):
        if is_numbers and index != longest and not (is_web_page and len(run) < 3):
            (number, stray), *_ = runs[min(index, longest) + 1][1]
            raise DryfitError(f"{path}, line {number}: {stray[:40]!r} stands among the numbers. Remove or correct it.")
    above = runs[longest - 1][1][-1].text if longest and not is_web_page else ""
    if is_numbered and re.fullmatch(r"[\w ]+[,;\t](?!value)\w+", above, re.IGNORECASE):
        return None  # such as step,loss
    header = above if _is_column(above) else ""
    neighbours = [runs[longest - 1][1][-1]] * bool(above) + [run[0] for _, run in runs[longest + 1 : longest + 2]]
    warnings += [
        f"Line {number:,}, {text[:40]!r}, is passed over, but may be a damaged sample"
        for number, text in neighbours
        if not is_web_page and (text.lower() in BLANKS or text[0] == "#" or 3 * sum(map(str.isdigit, text)) > len(text))
    ]
    skipped = len(lines) - len(body) - bool(header)
    notes = [f"Lines {body[0].number:,} to {body[-1].number:,} are read, and {skipped:,} around them passed over"]
    mark = decimal_mark((line.text.partition(" ")[0] for line in body), None)
    return _from_lines(path, body, notes * bool(skipped), header, mark)._replace(warnings=warnings)


def _without_gutter(path: object, lines: list[_Line]) -> tuple[list[_Line], list[str]]:
    """Copied from a web page, line numbers stand all above the values, or each above its own."""

    def counted(some: list[_Line]) -> int:
        return next((index for index, line in enumerate(some) if line.text != str(index + 1)), len(some))

    count, half = counted(lines), len(lines) // 2
    if count == len(lines) >= _SURE_COUNT:
        raise DryfitError(f"{path} has only the line numbers 1 to {count}. Copy the values too, or the raw file.")
    if 2 * half == len(lines) > 2 and count in (half, half + 1) and count < len(lines):  # a value may count on
        return lines[half:], []
    if count >= _SURE_COUNT:
        values = len(lines) - count
        return lines[count:], [f"It has {count:,} line numbers but {values:,} values, so the copy may be incomplete"]
    return lines[1::2] if 2 * half == len(lines) and counted(lines[::2]) == half > 2 else lines, []


def _from_lines(path: object, lines: list[_Line], assumptions: list[str], header: str, mark: str | None) -> Samples:
    values, units = [], []
    for number, text in lines:
        found = _VALUE.fullmatch(text)
        try:
            # A point before three digits is usual for MiB, and one for thousands is not.
            values.append(number_in(found[1] if found else text, mark or (None if "," in text else ".")))
        except ValueError as error:
            raise DryfitError(f"{path}, line {number}: the memory {error}. Correct it.") from None
        units.append(found[2].lower() if found and found[2] else None)
    named = re.search(_UNIT, header.lower())
    usual = named[1] if named else "bytes" if max(values) > _MOST_MIB else "mib"
    if not named and not all(units):
        reason = "bytes, since they are too large for MiB" if usual == "bytes" else "MiB"
        assumptions = [*assumptions, f"The figures are {reason}; a header such as allocated_gib says otherwise"]
    allocated = [round(value * _UNIT_BYTES[unit or usual]) for value, unit in zip(values, units, strict=True)]
    return Samples(allocated, None, assumptions, [])
