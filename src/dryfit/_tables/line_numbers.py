"""Takes out the line numbers that come along when a file is copied from a web page."""

from typing import NamedTuple

from dryfit._base.errors import DryfitError

SURE_COUNT = 10  # lines that count up, which measurements would not do by chance
_MOST_FURNITURE_LINES = 500


class Line(NamedTuple):
    number: int
    text: str


def without_line_numbers(path: object, lines: list[Line]) -> tuple[list[Line], int]:
    """They stand all above the file's lines, or each above its own. Gives what follows them, and how many they were."""
    texts = [line.text for line in lines[:_MOST_FURNITURE_LINES]]
    for start in (index for index, text in enumerate(texts) if text == "1" and "2" in texts[index + 1 : index + 3]):
        rest = lines[start:]
        count, half = _counted(rest), len(rest) // 2
        if count == len(rest) >= SURE_COUNT:
            raise DryfitError(f"{path} has only the line numbers 1 to {count}. Copy the values too, or the raw file.")
        if 2 * half == len(rest) > count and count in (half, half + 1) and half > 1:  # a value may count on
            return rest[half:], half
        if count >= SURE_COUNT:
            return rest[count:], count
        if (count := _counted(rest[::2])) >= SURE_COUNT or (count > 2 and 2 * count == len(rest)):
            return rest[1 : 2 * count : 2], count
    return lines, 0


def _counted(lines: list[Line]) -> int:
    return next((index for index, line in enumerate(lines) if line.text != str(index + 1)), len(lines))
