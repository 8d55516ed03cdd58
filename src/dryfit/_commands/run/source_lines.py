"""Ties a dry run's memory, growth, waits and branches to the lines of the user's code."""

import linecache
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dryfit._commands.run.result import Branch, GrowingLine, HeldLine, SourceLine, Sync
from dryfit._ir.script_record import NO_LINE, Line, ScriptRecord
from dryfit._ir.trace import Role, Trace

_MAX_LISTINGS = 8
_MAX_LISTING_CHARACTERS = 200_000
_HOLDS: dict[Role, str] = {
    "weight": "weights",
    "buffer": "weights",
    "gradient": "gradients",
    "optimizer": "optimizer_state",
    "activation": "activations",
    "input": "activations",
    "cache": "cache",
    "temporary": "temporaries",
}


def shown_path(file: str) -> str:
    path = Path(file).absolute()
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _at(line: Line) -> dict[str, Any]:
    file = str(Path(line.file).absolute())
    linecache.checkcache(file)
    return {"file": shown_path(file), "line": line.number, "code": linecache.getline(file, line.number).strip()}


def held_lines(trace: Trace, record: ScriptRecord, storages: Iterable[int]) -> list[HeldLine]:
    """Return the lines that allocated these storages, the largest first."""
    held: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for storage in storages:
        if storage < len(record.storage_lines) and record.storage_lines[storage] != NO_LINE:
            held[record.storage_lines[storage]][_HOLDS[trace.storages[storage].role]] += trace.storages[storage].nbytes
    lines = [
        HeldLine(**_at(record.lines[number]), bytes=holds.total(), holds=dict(holds.most_common()))
        for number, holds in held.items()
    ]
    return sorted(lines, key=lambda line: -line.bytes)


def growing_lines(record: ScriptRecord, growth_by_line: Counter[int]) -> list[GrowingLine]:
    """Return the lines that keep the tensors of earlier steps, and then those that make them."""
    keeping = [GrowingLine(**_at(line), variable=name, bytes_per_step=None) for name, line in record.keepers]
    return keeping + [
        GrowingLine(**_at(record.lines[number]), variable=None, bytes_per_step=nbytes)
        for number, nbytes in growth_by_line.most_common()
        if number != NO_LINE
    ]


def syncs_in(record: ScriptRecord, ops: range) -> list[Sync]:
    counts = Counter(number for index, number in record.sync_lines.items() if index in ops and number != NO_LINE)
    return [Sync(**_at(record.lines[number]), count=count) for number, count in counts.most_common()]


def branches_of(record: ScriptRecord) -> list[Branch]:
    return [Branch(**_at(line), value=value) for line, value in record.branches]


def sources_of(lines: Iterable[SourceLine]) -> dict[str, str]:
    files = list(dict.fromkeys(line.file for line in lines))[:_MAX_LISTINGS]
    texts = {file: "".join(linecache.getlines(str(Path(file).absolute()))) for file in files}
    return {file: text for file, text in texts.items() if len(text) <= _MAX_LISTING_CHARACTERS}
