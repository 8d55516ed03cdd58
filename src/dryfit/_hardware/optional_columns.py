"""Reads the optional columns of a user's prices: date, joins, network, host memory and disk.

A cell that cannot be read gives a warning and no error, because the row's price is of use without it.
"""

import datetime
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from dryfit._hardware.price_source import PriceSource
from dryfit._tables.numbers import number_in
from dryfit._tables.rows import BLANKS, Row, column_keys

_ANSWERS = dict.fromkeys(("yes", "y", "true", "1", "1.0", "x", "✓"), True)
_ANSWERS |= dict.fromkeys(("no", "n", "false", "0", "0.0"), False)
_NAMED_MONTH_FORMATS = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_RAM_UNITS = {"": 1, "g": 1, "gb": 1, "gib": 1, "t": 1024, "tb": 1024, "tib": 1024, "mb": 2**-10, "mib": 2**-10}
_DISK_UNITS = {"": 1, "g": 1, "gb": 1, "gib": 1.073741824, "t": 1000, "tb": 1000, "tib": 1099.511627776}
_NETWORK_UNITS = {"": 1.0} | {
    f"{prefix}{rate}": gbits * bits
    for prefix, gbits in (("m", 0.001), ("g", 1.0), ("t", 1000.0))
    for rate, bits in (*((name, 1) for name in ("", "b", "be", "bit", "bits", "bps", "b/s", "bit/s")), ("byte/s", 8))
}


def yes_or_no(text: str) -> bool | None:
    return _ANSWERS.get(text.lower())


def _joins(row: Row, column: str) -> bool | None:
    return yes_or_no(row.text(column))


def _date(row: Row, column: str) -> str | None:
    """Return the cell's date, unless it could be two dates, as 01/02/2026 could."""
    text = re.sub(r"[T ]\d\d?:\d\d.*", "", row.text(column)[:60])
    spaced = " ".join(re.findall(r"[^\W_]+", text))
    readings = set()
    for pattern in ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%Y%m%d" if len(spaced) == 8 else "", *_NAMED_MONTH_FORMATS):
        with suppress(ValueError):
            readings.add(datetime.datetime.strptime(spaced, pattern).date().isoformat())
    return readings.pop() if len(readings) == 1 and spaced else None


def _amount(units: Mapping[str, float], row: Row, column: str) -> float | None:
    """Return the cell's figure in the field's unit. The cell or the header may name another unit."""
    parts = re.fullmatch(r"(\d[\d.,'’\s]{0,30}?)\s?([A-Za-z/]*)( [A-Za-z ]*)?", row.text(column))
    if parts is None:
        return None
    in_header = re.search(r"[(\[]([^()\[\]]*)[)\]]\s*$", column)
    unit = parts[2] or (in_header[1].strip() if in_header else "")
    scale = units.get(re.sub(r"B(/s|ps)$", "byte/s", unit).lower())
    try:
        return None if scale is None else number_in(parts[1], row.decimal_mark) * scale or None
    except ValueError:
        return None


class _Column(NamedTuple):
    keys: frozenset[str]
    read: Callable[[Row, str], Any]
    example: str


def _keys(names: tuple[str, ...], units: tuple[str, ...]) -> frozenset[str]:
    return column_keys(*(name + unit for name in names for unit in ("", *units)))


_COLUMNS = {
    "date": _Column(column_keys("date", "as of", "price date", "updated", "last updated"), _date, "2026-10-07"),
    "joins": _Column(column_keys("joins", "multi node", "clusters"), _joins, "yes or no"),
    "network_gbits": _Column(
        _keys(("network", "network speed", "network bandwidth"), ("gbits", "gbit", "gbps", "gbit/s")),
        partial(_amount, _NETWORK_UNITS),
        "400 Gbit/s",
    ),
    "host_gib": _Column(
        _keys(("host", "host memory", "host ram", "ram", "system ram", "system memory", "cpu memory"), ("gib", "gb"))
        - {"host"},
        partial(_amount, _RAM_UNITS),
        "512 GiB",
    ),
    "disk_gb": _Column(_keys(("disk", "disk size", "storage"), ("gb",)), partial(_amount, _DISK_UNITS), "2 TB"),
}
OPTIONAL_KEYS = frozenset().union(*(column.keys for column in _COLUMNS.values()))


def stated_fields(row: Row, source: PriceSource) -> dict[str, Any]:
    """Return the fields of an `Offer` that the row's optional columns give."""
    fields = {}
    for field, (keys, read, example) in _COLUMNS.items():
        for column in [name for name in row.named(keys) if row.text(name).lower() not in BLANKS][:1]:
            fields[field] = read(row, column)
            if fields[field] is None:
                source.note(f"cells under {column} are not read (write {example})", row.text(column)[:40])
    if fields.get("network_gbits") and not row.named(_COLUMNS["joins"].keys):
        source.note("have a network, which counts only for machines that join (add a column joins)", row.text("gpu"))
    return fields
