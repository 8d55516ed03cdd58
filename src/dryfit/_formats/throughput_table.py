"""Tables of measured throughput as Lambda publishes them: a row for each system, a column for each model."""

import json
import os
import re
from pathlib import Path

from dryfit._formats.tables import Row, column_key, read_table
from dryfit._record.errors import DryfitError
from dryfit._record.files import csv_text, write_atomically
from dryfit._record.rank_result import System

_NAME = ("name_gpu", "name", "system")
_COUNT = ("num_gpu", "num_gpus", "gpus")
_WATTS = ("watt", "watts")
_PRICE = ("price", "purchase_usd", "price_usd")
_COUNT_IN_NAME = re.compile(r"\b(\d{1,3})\s*[x×]\s*", re.IGNORECASE)


def read_systems(path: str | os.PathLike[str]) -> list[System]:
    rows = read_table(path, _NAME)
    fixed = (*_NAME, *_COUNT, *_WATTS, *_PRICE)
    columns = {name: None for row in rows for name in row.cells if column_key(name) not in fixed}
    models = [name for name in columns if any(re.match(r"[+-]?\.?\d", row.text(name)) for row in rows)]  # not remarks
    if not models:
        raise DryfitError(f"{path} has no column of throughputs. Add one for each model, in samples a second.")
    return [_system(row, models) for row in rows]


def _system(row: Row, models: list[str]) -> System:
    name, count = row.text(*_NAME), row.number(*_COUNT)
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
        watts=row.number(*_WATTS) or None,
        purchase_usd=row.number(*_PRICE) or None,
        throughput={model: row.number(model) or None for model in models},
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
