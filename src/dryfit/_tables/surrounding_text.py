"""Strips what surrounds the data in a pasted or logged file: titles, code fences, line numbers and log prefixes."""

import re
from typing import NamedTuple

from dryfit._base.errors import DryfitError

MIN_NUMBERED_LINES = 10  # lines that count up, which measurements would not do by chance
_MAX_PREAMBLE_LINES = 500
# An object or a list of objects, wherever it stands; any other list only where it opens a line, as titles have "[1]".
_JSON_START = re.compile(
    r"""(?:\[\s{0,200}){0,200}\{\s*["']|^[ \t]*(?:\[\s{0,200}){1,200}(?:\]\s*\Z|[-\d.eE+]+\s*,|\[)""", re.M
)
# A line's number, the mark of a quotation, or a logger's time and level.
_LINE_PREFIX = re.compile(r"^(\d+[:|]? (?=[-$A-Z])|> |\[?(\d{4}-\d\d-\d\d[ T])?\d\d:\d\d:\d\d[\d.,Z]*\]? (INFO:? )?)")


class Line(NamedTuple):
    number: int
    text: str


def without_fences(text: str) -> str:
    """Blank the lines that open and close Markdown code blocks, so that the others keep their numbers."""
    return re.sub(r"^```.*", "", text, flags=re.MULTILINE)


def without_line_prefix(line: str) -> str:
    """Strip a leading line number, quotation mark, or logger's time and level."""
    return _LINE_PREFIX.sub("", line)


def holds_json(text: str) -> bool:
    """Return whether some line opens a JSON value. Braces inside a table's cell or a log's line do not count."""
    start = _JSON_START.search(text)
    if start is None:
        return False
    before = text[text.rfind("\n", 0, start.start()) + 1 : start.start()]
    return not set(before) & set(',;\t|"')


def json_start(text: str) -> int:
    """Return the position of the JSON value in a text that may have a title above it."""
    found = _JSON_START.search(text)
    start = found.start() if found else 0
    opening = text[start : start + 200]
    return start + len(opening) - len(opening.lstrip())


def without_line_numbers(path: object, lines: list[Line]) -> tuple[list[Line], int]:
    """Return the lines without their line numbers, and how many numbers were removed.

    The numbers come either as one block before the content, or each just before its own line.
    """
    texts = [line.text for line in lines[:_MAX_PREAMBLE_LINES]]
    for start in (index for index, text in enumerate(texts) if text == "1" and "2" in texts[index + 1 : index + 3]):
        rest = lines[start:]
        count, half = _counted(rest), len(rest) // 2
        if count == len(rest) >= MIN_NUMBERED_LINES:
            raise DryfitError(f"{path} has only the line numbers 1 to {count}. Copy the values too, or the raw file.")
        if 2 * half == len(rest) > count and count in (half, half + 1) and half > 1:  # a value may count on
            return rest[half:], half
        if count >= MIN_NUMBERED_LINES:
            return rest[count:], count
        if (count := _counted(rest[::2])) >= MIN_NUMBERED_LINES or (count > 2 and 2 * count == len(rest)):
            return rest[1 : 2 * count : 2], count
    return lines, 0


def _counted(lines: list[Line]) -> int:
    """Return how many leading lines count 1, 2, 3 and so on."""
    return next((index for index, line in enumerate(lines) if line.text != str(index + 1)), len(lines))
