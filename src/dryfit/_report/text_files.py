"""Renders a document as Markdown or CSV."""

import re
from typing import Any

from dryfit._base.csv_file import csv_text
from dryfit._base.printable import printable
from dryfit._report.document import Document

_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|&~$#]")


def _escaped(text: str) -> str:
    indent = len(text) - len(text.lstrip(" "))
    return "&nbsp;" * indent + _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(printable(text).split()))


def to_markdown(document: Document) -> str:
    return "\n".join(map(_section, document.with_sections()))


def _section(document: Document) -> str:
    blocks = [f"# {_escaped(document.title)}", _escaped(document.subtitle)]
    blocks.append("\n".join(_list_item(label, value) for label, value in document.headline + document.closing))
    for table in document.tables:
        rule = [":--" if index in table.text_columns else "--:" for index in range(len(table.columns))]
        rows = [map(_escaped, table.columns), rule, *(map(_escaped, row) for row in table.rows)]
        blocks += [
            f"## {_escaped(table.title)}" if table.title else "",
            "\n".join(f"| {' | '.join(row)} |" for row in rows),
        ]
        blocks.append(_escaped(table.caption))
    for title, notes in (("Warnings", document.warnings), ("Assumptions", document.assumptions)):
        if notes:
            blocks += [f"## {title}", "\n".join(f"- {_escaped(note)}" for note in notes)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _list_item(label: str, value: str) -> str:
    return f"- **{_escaped(label)}:** {_escaped(value)}" if label else f"- {_escaped(value)}"


def _flattened(record: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in record.items():
        flat |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
    return flat


def to_csv(document: Document) -> str:
    return csv_text(list(map(_flattened, document.records)))
