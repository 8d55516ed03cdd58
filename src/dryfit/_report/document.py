"""A result's presentation, independent of the output format. All of its strings are plain text."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from dryfit._base.printable import printable
from dryfit._results.base import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CONTEXT_LINES = 3


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    text_columns: Sequence[int] = (0,)  # aligned left; the rest hold figures
    caption: str = ""


class ListingLine(NamedTuple):
    number: int
    text: str
    figure: str
    share: float  # of the largest figure, for a bar
    note: str


class Listing(NamedTuple):
    """A source file with figures beside its lines. Only a page shows it."""

    title: str
    lines: list[ListingLine]

    def stretches(self) -> list[tuple[bool, list[ListingLine]]]:
        """Return the runs of lines, each with whether it is folded away for being long and far from any figure."""
        marked = [line.number for line in self.lines if line.figure or line.note]
        near = {number + offset for number in marked for offset in range(-_CONTEXT_LINES, _CONTEXT_LINES + 1)}
        runs = [(is_near, list(run)) for is_near, run in groupby(self.lines, lambda line: line.number in near)]
        return [(not is_near and len(run) > 2 * _CONTEXT_LINES, run) for is_near, run in runs]


@dataclass
class Document:
    """A title, headline figures, tables, notes and a chart, which each renderer turns into its own format."""

    title: str
    subtitle: str = ""
    headline: list[tuple[str, str]] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    closing: list[tuple[str, str]] = field(default_factory=list)  # what to do next, which a terminal shows last
    records: list[dict[str, Any]] = field(default_factory=list)  # the rows of a CSV file, as plain numbers
    chart: Callable[["Axes"], None] | None = None
    sections: list["Document"] = field(default_factory=list)
    listings: Sequence[Listing] = ()
    brief_tables: list[Table] | None = None  # for a terminal, where `tables` would be too long
    summaries: Sequence["Document"] = ()  # ever shorter; a terminal shows the first that fits one screen instead
    text_chart: Callable[[int], list[str]] | None = None  # the chart in characters, given the terminal's width

    def with_sections(self) -> list["Document"]:
        return [self, *(part for section in self.sections for part in section.with_sections())]

    def charted(self) -> list["Document"]:
        return [part for part in self.with_sections() if part.chart]


def shortened(name: str, length: int = 44) -> str:
    """Cut the middle out of a name that would crowd a chart."""
    name = printable(name)
    return name if len(name) <= length else f"{name[: length // 2]}…{name[1 - length // 2 :]}"


def document_for(result: Result, topic: str) -> Document:
    """Start a document with the result's model, flags, warnings and assumptions."""
    return Document(
        title=f"{result.workload.model}: {topic}",
        subtitle=shlex.join(result.workload.flags()),
        warnings=result.warnings,
        assumptions=result.assumptions,
    )


def document_of_file(result: Result, topic: str) -> Document:
    """Start a document for another tool's file, which has a name but no flags."""
    return replace(document_for(result, topic), subtitle="")
