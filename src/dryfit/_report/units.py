"""Formats numbers with their units and three significant digits."""

import math
from collections.abc import Callable, Sequence
from functools import wraps


class SortableText(str):
    """A formatted number that keeps its value, so that an HTML table can sort by it."""

    value: float


def _sortable(spell: Callable[..., str]) -> Callable[..., str]:
    @wraps(spell)
    def spelled(value: float, *options: int) -> str:
        figure = SortableText(spell(value, *options))
        figure.value = value
        return figure

    return spelled


def digits(value: float, significant: int = 3) -> str:
    if value == 0:
        return "0"
    decimals = significant - 1 - math.floor(math.log10(abs(float(f"{value:.{significant}g}"))))
    return f"{round(value, decimals):,.{max(decimals, 0)}f}"


def _scaled(value: float, base: int, units: Sequence[str]) -> str:
    step = 0
    while abs(value) >= 999.5 and step < len(units) - 1:
        value, step = value / base, step + 1
    return f"{digits(value) if step else round(value)} {units[step]}".rstrip()


@_sortable
def count(value: float) -> str:
    return _scaled(value, 1000, ("", "k", "M", "B", "T", "P"))


@_sortable
def flops(value: float) -> str:
    return _scaled(value, 1000, ("", "k", "M", "G", "T", "P", "E"))


@_sortable
def size(nbytes: float) -> str:
    return _scaled(nbytes, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))


@_sortable
def duration(seconds: float) -> str:
    for limit, scale, unit in ((1e-3, 1e6, "µs"), (1, 1e3, "ms"), (120, 1, "s"), (7200, 1 / 60, "min")):
        if seconds < limit:
            return f"{digits(seconds * scale)} {unit}"
    return f"{digits(seconds / 3600)} h"


@_sortable
def dollars(usd: float) -> str:
    return f"${usd:.2f}" if 0.1 <= usd < 10 else f"${digits(usd)}"


def plural(number: int, noun: str, ending: str = "s") -> str:
    """Format a count with its noun, as in "1 run" and "1,200 runs"."""
    return f"{number:,} {noun}{'' if number == 1 else ending}"


def share(fraction: float) -> str:
    return f"{fraction:.1%}" if fraction else ""


def shape(sizes: Sequence[int]) -> str:
    return "×".join(map(str, sizes)) or "scalar"
