"""Interprets the column names in a memory log's header."""

import re

from dryfit._base.errors import DryfitError
from dryfit._tables.rows import Row, column_key

# torch's own tools, and most scripts, divide by powers of two whatever they call the result.
UNIT_BYTES = {"bytes": 1, "kb": 2**10, "kib": 2**10, "mb": 2**20, "mib": 2**20, "gb": 2**30, "gib": 2**30}
UNIT = "|".join(UNIT_BYTES)

# At the end, and with no figure before it: "Tesla T4 16GB" is a title.
_STATED_UNIT = re.compile(rf"(?:^|(?<!\d) |[_/(\[]|mem|memory|alloc|allocated|used|vram)({UNIT})[)\]]?$")
_MEMORY = re.compile(r"(?<![a-z])(alloc|mem|vram|used)|gpumem|cudamem")
_NO_AMOUNT = re.compile(r"%|percent|util|free|total(?!.*alloc)|clock|bandwidth|cpu|host|delta|diff|retries|time|__m")
_FALLBACK_MEMORY = re.compile(r"reserved|cached|max|peak")
_STEP_KEYS = ("step", "globalstep", "iteration", "iter")
_STEP_OR_LAYER = re.compile(r"step|iter|epoch|time|layer|module|phase|sample|call|hook")
_DEVICE = re.compile(r"(device|gpu|cuda)(id|index|idx)?|(local|global)?rank|uuid|pci\.?busid")


def stated_unit(name: str) -> str | None:
    """Return the unit at the end of a column name, such as "mib", or None."""
    found = _STATED_UNIT.search(re.sub(r"([kmg])(?:ilo|ega|iga)bytes", r"\1b", name.lower().strip()[-40:]))
    return found[1] if found else None


def names_memory(name: str) -> bool:
    name = name.lower()
    is_short = len(name) < 60 and len(name.split()) <= 4 and not re.search(r"\.(csv|txt|log)\b", name)
    return is_short and bool(_MEMORY.search(name) or stated_unit(name))


def names_step_or_layer(name: str) -> bool:
    return bool(_STEP_OR_LAYER.search(name.lower()))


def memory_column(path: object, names: list[str]) -> str | None:
    """Return the column of allocated memory, or None if the table is not a memory log."""
    columns = [name for name in names if names_memory(name)]
    is_log = any(map(names_step_or_layer, names)) or any(re.search("alloc|used", name.lower()) for name in columns)
    if not columns or not (is_log or len(names) - len(columns) <= 1):
        return None
    amounts = [name for name in columns if not _NO_AMOUNT.search(name.lower())]
    if not amounts:
        raise DryfitError(f"{path} has {columns[0]}, which is not the memory in use. Log the allocated MiB.")
    likely = [name for name in amounts if not _FALLBACK_MEMORY.search(name.lower())] or amounts
    likely = [name for name in likely if "alloc" in name.lower()] or likely
    if len(likely) > 1:
        raise DryfitError(f"{path} has memory in {' and '.join(likely[:3])}. Keep one, or name it allocated_mib.")
    return likely[0]


def check_one_device(path: object, rows: list[Row]) -> None:
    """Raise if the rows come from several devices.

    A column named `index` is the GPU's number in nvidia-smi's output, but the row's number in pandas'.
    """
    for name in rows[0].cells:
        if _DEVICE.fullmatch(key := column_key(name)) or key == "index":
            count = len({row.text(name) for row in rows})
            if count > 1 and (key != "index" or count < len(rows)):
                raise DryfitError(f"{path} mixes the memory of {count} devices ({name}). Keep the rows of one.")


def step_labels(rows: list[Row]) -> list[str] | None:
    return as_steps([row.text(*_STEP_KEYS) for row in rows])


def as_steps(labels: list[str]) -> list[str] | None:
    """Return the labels if they group samples into steps, or None if they only number the rows."""
    return labels if all(labels) and len(set(labels)) < len(labels) else None
