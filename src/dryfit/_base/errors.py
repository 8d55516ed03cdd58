"""The errors that users see. Each message names the offending value and the next step."""

import difflib
from collections.abc import Iterable

from pydantic import ValidationError


class DryfitError(Exception):
    """Input that dryfit cannot work with. The command prints the message and exits with status 2."""


class ModelError(DryfitError):
    """The model could not be found, built or run."""


class WorkloadError(DryfitError, ValueError):
    """The options are invalid or contradict each other."""


class SequenceTooShort(WorkloadError):
    """--seq has no room for the tokens of a sample's images or audio. `least` is the shortest length that has."""

    def __init__(self, message: str, least: int) -> None:
        super().__init__(message, least)
        self.least = least

    def __str__(self) -> str:
        return f"{self.args[0]}. Raise --seq."


class NewerFormat(DryfitError):
    """A file was written by a later release, in a format that this one cannot read."""

    def __init__(self, path: object, found: str) -> None:
        super().__init__(f"{path} has {found}, which is newer than this dryfit reads. Upgrade dryfit.")
        self._arguments = (str(path), found)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self._arguments, vars(self)


def install_line(extra: str) -> str:
    return f"Install it with: pip install 'dryfit[{extra}]'"


def suggest(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the nearest known names, or "" if none is near."""
    by_lowercase = {candidate.lower(): candidate for candidate in known}
    wanted = name.lower()
    containing = sorted((candidate for candidate in by_lowercase if wanted and wanted in candidate), key=len)
    nearest = list(dict.fromkeys(containing[:3] + difflib.get_close_matches(wanted, by_lowercase)))[:4]
    return f" Did you mean {', '.join(by_lowercase[match] for match in nearest)}?" if nearest else ""


def summarize(error: BaseException) -> str:
    """Format another library's exception as one line."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:400]}{'...' if len(text) > 400 else ''}".rstrip(":. ")


def first_problem(error: ValidationError) -> str:
    """Format the first validation error as its location and its message."""
    problem = error.errors()[0]
    place = ".".join(str(part) for part in problem["loc"])
    return f"{place}: {problem['msg']}" if place else problem["msg"]
