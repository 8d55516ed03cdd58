"""Writes records as CSV that is safe to open in a spreadsheet."""

import csv
import io
import json
from typing import Any

from dryfit._base.printable import printable


def csv_text(records: list[dict[str, Any]]) -> str:
    """Return one line for the header and one for each record."""
    columns = list({name: None for record in records for name in record})
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(record.get(name)) for name in columns] for record in records)
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    looks_like_formula = value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{printable(value)}" if looks_like_formula else printable(value)
