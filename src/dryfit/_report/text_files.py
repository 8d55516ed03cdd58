"""A document as Markdown or CSV."""

import csv
import io
import json
import re
from typing import Any

from dryfit._report.document import Document

_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|&~$#]")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _escaped(text: str) -> str:
    indent = len(text) - len(text.lstrip(" "))
    return "&nbsp;" * indent + _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.split()))


def to_markdown(document: Document) -> str:
    blocks = [f"# {_escaped(document.title)}", _escaped(document.subtitle)]
    blocks.append("\n".join(f"- **{_escaped(label)}:** {_escaped(value)}" for label, value in document.headline))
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


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return json.dumps(value)
    # A spreadsheet would run a name that starts like a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def _flattened(record: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in record.items():
        flat |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
    return flat


def to_csv(document: Document) -> str:
    records = list(map(_flattened, document.records))
    columns = list({name: None for record in records for name in record})
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_cell(record.get(name)) for name in columns] for record in records)
    return text.getvalue()
