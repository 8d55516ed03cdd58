"""Renders a document for the terminal."""

import math

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from dryfit._base.printable import printable
from dryfit._report.document import Document, Table

_PIPED_WIDTH = 140
_MAX_ROWS = 1000
_SCREEN_LINES = 32


def plain(text: str, style: str = "") -> Text:
    """Wrap text so that it is never read as markup or as an escape sequence."""
    return Text(printable(text), style)


def to_terminal(document: Document) -> str:
    """Render a document, or its longest summary that fits one screen, with standard output's width and colours."""
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    for summary in document.summaries[:-1]:
        text = _rendered(console, summary)
        widths = (Text.from_ansi(line).cell_len for line in text.splitlines())
        if sum(max(math.ceil(width / console.width), 1) for width in widths) <= _SCREEN_LINES:
            return text
    return _rendered(console, document.summaries[-1] if document.summaries else document)


def _rendered(console: Console, document: Document) -> str:
    with console.capture() as captured:
        for part in document.with_sections():
            _lay_out(console, part)
            console.print()
    return "\n".join(line.rstrip() for line in captured.get().splitlines()).rstrip()  # rich pads a table's lines


def _lay_out(console: Console, document: Document) -> None:
    console.print(plain(document.title, "bold"))
    if document.subtitle:
        console.print(plain(document.subtitle, "dim"), soft_wrap=True)
    if document.headline:
        console.print()
        _print_pairs(console, [(plain(label, "bold"), plain(value)) for label, value in document.headline])
    if document.text_chart and not console.options.ascii_only:
        console.print()
        for line in document.text_chart(min(console.width, 100)):
            console.print(plain(line), no_wrap=True)
    for table in document.brief_tables or document.tables:
        console.print()
        _print_table(console, table)
    notes = [(plain("Warning", "bold yellow"), plain(warning)) for warning in document.warnings]
    notes += [(plain("Assumed", "dim"), plain(assumption, "dim")) for assumption in document.assumptions]
    if notes:
        console.print()
        _print_pairs(console, notes)
    if document.closing:
        console.print()
        width = max(len(label) for label, _ in document.closing)
        for label, value in document.closing:  # a command is not broken, so that it can be copied
            console.print(plain(label.ljust(width + 1), "bold"), plain(value), soft_wrap=True)


def _print_pairs(console: Console, pairs: list[tuple[Text, Text]]) -> None:
    grid = RichTable.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for pair in pairs:
        grid.add_row(*pair)
    console.print(grid)


def _print_table(console: Console, table: Table) -> None:
    if table.title:
        console.print(plain(table.title, "bold"))
    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0), header_style="none")
    for index, column in enumerate(table.columns):
        is_text = index in table.text_columns
        widest = max((len(row[index]) for row in table.rows), default=0)
        # Names may fold in a narrow terminal, but a figure is never cut.
        drawn.add_column(
            plain(column),
            justify="left" if is_text else "right",
            overflow="fold",
            min_width=None if is_text else widest,
        )
    for row in table.rows[:_MAX_ROWS]:
        drawn.add_row(*map(plain, row))
    console.print(drawn)
    if len(table.rows) > _MAX_ROWS:
        console.print(plain(f"And {len(table.rows) - _MAX_ROWS:,} more rows, which --json and -o give.", "dim"))
    if table.caption:
        console.print(plain(table.caption, "dim"))
