"""Tables of measured throughput as Lambda publishes them: a row for each system, a column for each model."""

import json
import os
import re
from pathlib import Path

from dryfit._formats.tables import Row, column_keys, possible_headers, rows_under, without_unit
from dryfit._record.errors import DryfitError
from dryfit._record.files import csv_text, write_atomically
from dryfit._record.rank_result import System

_NAME = ("name_gpu", "name", "system")
_COUNT = ("num_gpu", "num_gpus", "gpus")
_WATTS = ("watt", "watts", "power", "tdp")
_PRICE = ("price", "purchase_usd", "price_usd")
_NO_MODELS = column_keys(
    *_NAME,
    *_COUNT,
    *_WATTS,
    *_PRICE,
    "",
    "#",
    "id",
    "index",
    "no",
    "no.",
    "rank",
    "unnamed:_0",
    "date",
    "year",
    "gpu",
    "notes",
)
_OTHER_UNIT = re.compile(r"[(\[](?!(w|watts?|usd|us\$|\$)[)\]])", re.IGNORECASE)
_SAVED_PREFIX = "throughput."
_COUNT_IN_NAME = re.compile(r"\b(\d{1,3})\s*[x×]\s*", re.IGNORECASE)


def looks_like_throughput(text: str) -> bool:
    figures, names = column_keys(*_COUNT, *_WATTS, *_PRICE), column_keys("name_gpu", "system")
    return any(
        (keys & names and len(keys) > 1) or ("name" in keys and keys & figures) for keys in possible_headers(text)
    )


def parse_systems(path: object, text: str) -> list[System]:
    rows = rows_under(path, text, _NAME)
    columns = list({name: None for row in rows for name in row.cells})
    count, watts, price = (
        [c for c in columns if without_unit(c) in column_keys(*names)] for names in (_COUNT, _WATTS, _PRICE)
    )
    if unit := next((name for name in watts + price if _OTHER_UNIT.search(name)), None):
        raise DryfitError(f"{path} has a column {unit}, but needs watts and the US dollars to buy. Convert it.")
    # A ranking that was saved as CSV has many figures for each model.
    models = {name.removeprefix(_SAVED_PREFIX): name for name in columns if name.startswith(_SAVED_PREFIX)}
    others = [name for name in columns if without_unit(name) not in _NO_MODELS]
    models = models or {c: c for c in others if any(re.match(r"[+-]?\.?\d", row.text(c)) for row in rows)}  # no remarks
    if not models:
        raise DryfitError(f"{path} has no column of throughputs. Add one for each model, in samples a second.")
    return [_system(row, row.number(*count), watts, price, models) for row in rows]


def _system(row: Row, count: float | None, watts: list[str], price: list[str], models: dict[str, str]) -> System:
    name = row.text(*_NAME)
    if not name:
        raise row.fault(f"it has no {_NAME[0]}")
    named_count = _COUNT_IN_NAME.search(name)
    count = (int(named_count[1]) if named_count else 1) if count is None else count
    if count < 1 or count % 1:
        raise row.fault(f"the number of GPUs is {count:g}")
    return System(
        name=name,
        gpu=" ".join(word for word in _COUNT_IN_NAME.sub("", name, 1).split() if word.lower() != "nvlink"),
        gpus=int(count),
        watts=row.number(*watts) or None,
        purchase_usd=row.number(*price) or None,
        throughput={model: row.number(column) or None for model, column in models.items()},
    )


def check_table_destination(path: str | os.PathLike[str] | None) -> None:
    if path is not None and Path(path).suffix.lower() not in (".json", ".csv"):
        raise DryfitError(f"The format of {path} is not known. End its name in .json or .csv.")


def write_systems(path: str | os.PathLike[str], systems: list[System]) -> None:
    rows = [
        {_NAME[0]: s.name, _COUNT[0]: s.gpus, _WATTS[0]: s.watts, _PRICE[0]: s.purchase_usd, **s.throughput}
        for s in systems
    ]
    if Path(path).suffix.lower() == ".json":
        write_atomically(path, json.dumps(rows, indent=1) + "\n")
    else:
        write_atomically(path, csv_text(rows))
