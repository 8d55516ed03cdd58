"""Reads the offers in a user's own table of prices."""

import re
from collections.abc import Mapping
from pathlib import Path

from dryfit._base.errors import DryfitError
from dryfit._base.text_file import FilePath
from dryfit._hardware.gpus import Gpu, find_gpu, spelling
from dryfit._hardware.optional_columns import OPTIONAL_KEYS, stated_fields, yes_or_no
from dryfit._hardware.price_source import PriceSource, abbreviated, has_memory, is_chip
from dryfit._tables.rows import BLANKS, COUNT_KEYS, Row, column_keys, has_figures, without_unit

PRICE_KEYS = column_keys(
    *(f"{figure}{rate}" for figure in ("usd", "$", "price", "cost") for rate in ("/h", "/hr", "/hour", " per hour")),
    *("price", "cost", "hourly", "hourly price", "hourly rate"),
)
SPOT_PRICE_KEYS = frozenset(f"spot{key}" for key in PRICE_KEYS)
_SPOT_KEYS = column_keys("spot", "is_spot", "preemptible", "interruptible")
_MEMORY_KEYS = column_keys("memory", "memory_gb", "memory_gib", "vram", "vram_gb", "gpu_memory")
_KNOWN_KEYS = column_keys("gpu", "provider", "instance").union(
    PRICE_KEYS, SPOT_PRICE_KEYS, _SPOT_KEYS, COUNT_KEYS, _MEMORY_KEYS, OPTIONAL_KEYS
)


def plain_source(path: FilePath, rows: list[Row], gpus: Mapping[str, Gpu], spot: bool) -> PriceSource:
    source = PriceSource(Path(path).name, gpus, spot)
    # A column named only "spot" holds either a yes or no for each row, or its spot price.
    marks = [name for name in rows[0].named(_SPOT_KEYS) if all(_is_mark(row.text(name)) for row in rows)]
    for row in rows:
        _add_row(row, source, marks)
    if not (spot or source.offers) and any(yes_or_no(row.text(*marks)) or row.named(SPOT_PRICE_KEYS) for row in rows):
        source.warnings.append(f"{source.name} has no on-demand prices. Add --spot to use its spot prices")
    if unread := [name for name in rows[0].cells if without_unit(name) not in _KNOWN_KEYS and has_figures(rows, name)]:
        source.warnings.append(f"In {source.name}, these columns are not read: {abbreviated(unread)}")
    return source


def _is_mark(text: str) -> bool:
    return text.lower() in BLANKS or yes_or_no(text) is not None


def _add_row(row: Row, source: PriceSource, spot_marks: list[str]) -> None:
    if not row.named(PRICE_KEYS | SPOT_PRICE_KEYS):
        raise row.fault("there is no column usd_per_hour")
    if row.text("currency").upper() not in ("", "USD", "$", "US$"):
        raise row.fault(f"the price is in {row.text('currency')}, and not in US dollars")
    gpu, count = _gpu_of_row(row, source.gpus), row.number(*row.named(COUNT_KEYS))
    if count is not None and (count < 1 or count % 1):
        raise row.fault(f"the number of GPUs is {count:g}")
    is_spot_row = yes_or_no(row.text(*spot_marks))
    if is_spot_row and not source.is_spot:
        return
    spot_columns = row.named(SPOT_PRICE_KEYS) or [name for name in row.named({"spot"}) if name not in spot_marks]
    usd = _price(row, spot_columns if source.is_spot and not is_spot_row else row.named(PRICE_KEYS))
    provider = row.text("provider") or Path(source.name).stem
    source.add(provider, row.text("instance"), gpu, int(count or 1), usd, **stated_fields(row, source))


def _price(row: Row, columns: list[str]) -> float | None:
    if not columns:
        return None
    if re.search(r"[(\[](?!(us)?(\$|usd)? ?((/|per) ?(h|hr|hour))?[)\]])", columns[0].lower()):
        raise row.fault(f"{columns[0]} is not in US dollars an hour")
    if len(columns) > 1:
        raise row.fault(f"both {columns[0]} and {columns[1]} give a price")
    return row.number(*columns)


def _gpu_of_row(row: Row, gpus: Mapping[str, Gpu]) -> Gpu:
    """Return the row's GPU. A memory column distinguishes GPUs that share a name."""
    try:
        gpu = find_gpu(row.text("gpu"), gpus)
    except DryfitError as error:
        raise DryfitError(f"{row.place}: {error} --hardware adds GPUs.") from error
    stated = re.match(r"\d{1,4}", row.text(*row.named(_MEMORY_KEYS)))
    if stated is None or has_memory(gpu, int(stated[0])):
        return gpu
    chip, *socket = (word for word in spelling(gpu.id) if not word.endswith("gb"))
    matches = [candidate for candidate in gpus.values() if is_chip(candidate, chip, int(stated[0]))]
    if not (matches := [candidate for candidate in matches if all(word in candidate.id for word in socket)]):
        raise row.fault(f"{gpu.id} has {gpu.memory_gib:g} GiB, and not {stated[0]}")
    return matches[0]
