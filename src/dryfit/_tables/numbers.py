"""Parses numbers with decimal commas, thousands separators and currency signs."""

import math
import re
from collections.abc import Iterable

MAX_NUMBER = 1e18
MIN_NUMBER = 1e-18  # but for zero. With both bounds, no ratio of two figures overflows

_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}
_DECORATION = re.compile(r"^(US)?\$|(USD|\$)$|(?<=\d)[\s'’](?=\d{3}(\D|$))|^'")
_FRACTION = re.compile(r"\$?[\d.,\s]{0,40}\d([.,])\d+([eE][+-]?\d+)?")
_AMBIGUOUS = re.compile(r"\$?[1-9]\d{0,2}[.,]\d{3}")
_OTHER_MARK = {".": ",", ",": "."}


def decimal_mark(cells: Iterable[str], usual: str | None) -> str | None:
    """Infer the decimal mark from the unambiguous numbers.

    Return `usual` if there are none, and None if they disagree.
    """
    marks = set()
    for cell in cells:
        if (match := _FRACTION.fullmatch(cell)) and not _AMBIGUOUS.fullmatch(cell):
            is_repeated = cell.count(match[1]) > 1  # so it groups thousands, unless this is a date or a version
            if not is_repeated or _GROUPED[_OTHER_MARK[match[1]]].fullmatch(cell.removeprefix("$")):
                marks.add(_OTHER_MARK[match[1]] if is_repeated else match[1])
    return marks.pop() if len(marks) == 1 else None if marks else usual


def number_in(written: str, mark: str | None) -> float:
    """Parse a non-negative number. The ValueError's message is worded to follow the field's name."""
    text = _DECORATION.sub("", written).strip()
    shown = written[:40]
    if mark is None and _AMBIGUOUS.fullmatch(text):
        raise ValueError(f"is {shown}, where the mark may be for decimals or for thousands")
    mark = mark or ("," if text.rfind(",") > text.rfind(".") else ".")
    if _GROUPED[mark].fullmatch(text):
        text = text.replace("." if mark == "," else ",", "")
    try:
        value = float(text.replace(mark, "."))
    except ValueError:
        value = math.nan
    if not value >= 0:
        raise ValueError(f"is {shown!r}, which is not a number of zero or more")
    if value and not MIN_NUMBER <= value <= MAX_NUMBER:
        raise ValueError(f"is {shown}, which is outside the limits of {MIN_NUMBER:g} to {MAX_NUMBER:g}")
    return abs(value)
