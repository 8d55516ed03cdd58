"""Lays out the remedies of a memory estimate."""

from dryfit._commands.memory.result import Memory, Remedy
from dryfit._predict.predictor import SPARE_MEMORY
from dryfit._report import units
from dryfit._report.document import Table

_SHOWN_IN_KEYS = 5
_NARROWLY = "narrowly"


def remedy_table(memory: Memory) -> Table:
    """In a file's keys a remedy takes a line for each, so those that are not enough are left out if any is."""
    shown, is_in_keys = memory.remedies, any(remedy.edits for remedy in memory.remedies)
    if is_in_keys:
        shown = ([remedy for remedy in shown if remedy.fits] or shown)[:_SHOWN_IN_KEYS]
    cells = [row for number, remedy in enumerate(shown, 1) for row in _rows(memory, remedy, number * is_in_keys)]
    columns = ["", "Change", "Saves", "Peak reserved", "Host memory", "Speed", "Fits"]
    columns = [column for column in columns if any(row.get(column) for row in cells)]
    notes = {
        "* Changes what the model learns or returns.": any(remedy.changes_result for remedy in shown),
        "A dot joins nested keys.": any("." in edit.key for remedy in shown for edit in remedy.edits),
        "Speed compares with the set-up as it is, if that had the memory.": "Speed" in columns,
        f"Narrowly is with under {SPARE_MEMORY:.0%} to spare.": any(row.get("Fits") == _NARROWLY for row in cells),
        f"--json has {len(memory.remedies) - len(shown)} more.": len(shown) < len(memory.remedies),
    }
    return Table(
        "What would help",
        columns,
        [[row.get(column, "") for column in columns] for row in cells],
        range(columns.index("Change") + 1),
        " ".join(note for note, applies in notes.items() if applies),
    )


def _rows(memory: Memory, remedy: Remedy, number: int) -> list[dict[str, str]]:
    first, *others = remedy.change.split("; ") if number else [remedy.change]
    is_narrow = remedy.peak_reserved_bytes > (1 - SPARE_MEMORY) * (memory.capacity_bytes or 0)
    mark = " *" * remedy.changes_result
    figures = {
        "": f"{number}{mark}" if number else "",
        "Change": first if number else first + mark,
        "Saves": "" if number else units.size(max(memory.peak_reserved_bytes - remedy.peak_reserved_bytes, 0)),
        "Peak reserved": units.size(remedy.peak_reserved_bytes),
        "Host memory": units.size(remedy.host_bytes) if remedy.host_bytes else "",
        "Speed": f"{remedy.relative_speed:.2f}×" if remedy.relative_speed else "",
        "Fits": (_NARROWLY if is_narrow else "yes") if remedy.fits else "no",
    }
    return [figures, *({"Change": line} for line in others)]
