"""A result laid out for reading, apart from the medium. All of its strings are plain text."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dryfit._record.results import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    text_columns: Sequence[int] = (0,)  # aligned left; the rest hold figures
    caption: str = ""


@dataclass
class Document:
    title: str
    subtitle: str = ""
    headline: list[tuple[str, str]] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    records: list[dict[str, Any]] = field(default_factory=list)  # the rows of a CSV file, as plain numbers
    chart: Callable[["Axes"], None] | None = None
    sections: list["Document"] = field(default_factory=list)  # that only a page has room for
    sketch: Callable[[int], list[str]] | None = None  # the chart in characters, given the terminal's width


def printable(text: str) -> str:
    """Without control characters, which a terminal would obey and XML forbids."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def document_for(result: Result, topic: str) -> Document:
    return Document(
        title=f"{result.workload.model}: {topic}",
        subtitle=shlex.join(result.workload.flags()),
        warnings=result.warnings,
        assumptions=result.assumptions,
    )
