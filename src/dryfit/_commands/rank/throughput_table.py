"""Reads and writes throughput tables in Lambda's layout: a row for each system and a column for each model."""

import json
import os
import re
from pathlib import Path

from dryfit._base.csv_file import csv_text
from dryfit._base.errors import DryfitError
from dryfit._base.files import write_atomically
from dryfit._commands.rank.result import System
from dryfit._tables.rows import COUNT_KEYS, Row, column_keys, has_figures, without_unit
from dryfit._tables.tables import possible_headers, rows_under

_NAME = ("name_gpu", "name", "system", "gpu")
_WATT_KEYS = column_keys("watt", "watts", "power", "tdp")
_PRICE_KEYS = column_keys("price", "purchase_usd", "price_usd", "cost")
_ROW_NUMBER_KEYS = column_keys("", "#", "id", "index", "no", "no.", "rank", "unnamed: 0")
_OTHER_FIGURE = re.compile(r"^(vram|mem|batch|bandwidth|price|cost|usd|date$|year$|notes$)|tflops")  # as column keys
_OTHER_UNIT = re.compile(r"[(\[](?!(w|watts?|usd|us\$|\$)[)\]])", re.IGNORECASE)
_TIME = re.compile(r"latency|[(\[_](ms|s|sec|seconds)[)\]]?$(?<!per_s)(?<!per_sec)", re.IGNORECASE)
_SAVED_PREFIX = "throughput."
_COUNT_IN_NAME = re.compile(r"\b(\d{1,3})\s*[x×]\s*|\s[x×]\s?(\d{1,3})$", re.IGNORECASE)


def looks_like_throughput(text: str) -> bool:
    """Return whether a table's header is that of a throughput table.

    A table with both `name` and `gpu` columns and no watts is a price list instead.
    """
    names = column_keys("name_gpu", "system")
    return any(
        (keys & names and len(keys) > 1)
        or ("name" in keys and (keys & _WATT_KEYS or ("gpu" not in keys and keys & (COUNT_KEYS | _PRICE_KEYS))))
        for keys in possible_headers(text)
    )


def parse_systems(path: object, text: str) -> tuple[list[System], list[str]]:
    """Return a table's systems, and a warning that names any numeric columns that were not read as models."""
    rows = rows_under(path, text, _NAME)
    columns = list({name: None for row in rows for name in row.cells})
    known = _WATT_KEYS | _PRICE_KEYS
    if unit := next((name for name in columns if without_unit(name) in known and _OTHER_UNIT.search(name)), None):
        raise DryfitError(f"{path} has a column {unit}, but needs watts and the US dollars to buy. Convert it.")
    known |= COUNT_KEYS | _ROW_NUMBER_KEYS | column_keys(*_NAME)
    figures = [name for name in columns if without_unit(name) not in known and has_figures(rows, name)]
    unread = [name for name in figures if _OTHER_FIGURE.search(without_unit(name))]
    # A ranking that was saved as CSV has many figures for each model.
    saved = {name.removeprefix(_SAVED_PREFIX): name for name in columns if name.startswith(_SAVED_PREFIX)}
    models = saved or {name: name for name in figures if name not in unread}
    if timed := next((name for name in models if _TIME.search(name)), None):
        raise DryfitError(f"{path} has a column {timed}, which is a time. Convert it to samples a second.")
    if not models:
        raise DryfitError(f"{path} has no column of throughputs. Add one for each model, in samples a second.")
    warnings = [f"These columns are taken for no model's, and are not read: {', '.join(unread)}"]
    return [_system(row, models) for row in rows], warnings if unread and not saved else []


def _system(row: Row, models: dict[str, str]) -> System:
    """Return the system in a row. Without a column for the count of GPUs, it is read from a name such as "4x A100"."""
    name, count = row.text(*_NAME), row.number(*row.named(COUNT_KEYS))
    if not name:
        raise row.fault(f"it has no {_NAME[0]}")
    named_count = _COUNT_IN_NAME.search(name)
    count = (int(named_count[1] or named_count[2]) if named_count else 1) if count is None else count
    if count < 1 or count % 1:
        raise row.fault(f"the number of GPUs is {count:g}")
    return System(
        name=name,
        gpu=" ".join(word for word in _COUNT_IN_NAME.sub("", name, 1).split() if word.lower() != "nvlink"),
        gpus=int(count),
        watts=row.number(*row.named(_WATT_KEYS)) or None,
        purchase_usd=row.number(*row.named(_PRICE_KEYS)) or None,
        throughput={model: row.number(column) or None for model, column in models.items()},
    )


def check_table_destination(path: str | os.PathLike[str] | None) -> None:
    if path is not None and Path(path).suffix.lower() not in (".json", ".csv"):
        raise DryfitError(f"The format of {path} is not known. End its name in .json or .csv.")


def write_systems(path: str | os.PathLike[str], systems: list[System]) -> None:
    """Write the systems as a JSON or CSV table that `parse_systems` reads back."""
    rows = [
        {"name_gpu": s.name, "num_gpu": s.gpus, "watt": s.watts, "price": s.purchase_usd, **s.throughput}
        for s in systems
    ]
    if Path(path).suffix.lower() == ".json":
        write_atomically(path, json.dumps(rows, indent=1) + "\n")
    else:
        write_atomically(path, csv_text(rows))
