"""Builds the report for a validation."""

import shlex
import statistics
from typing import TYPE_CHECKING

from dryfit._commands.validate.report import FIGURE_NAMES
from dryfit._commands.validate.result import Check, Validation
from dryfit._report import units
from dryfit._report.charts import INK, PALETTE
from dryfit._report.document import Document, Table, shortened
from dryfit._report.views import view_of
from dryfit._results.machine import machine_line

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DRAWN_CHECKS = 32
_COLOURS = {"peak_allocated_bytes": 0, "peak_reserved_bytes": 3, "capacity_bytes": 2, "step_seconds": 1}


@view_of(Validation)
def validation_document(result: Validation) -> Document:
    times = [check for check in result.checks if check.figure == "step_seconds"]
    memory = [check for check in result.checks if check.figure != "step_seconds"]
    document = Document(f"dryfit on {result.machine.name}", warnings=result.warnings, assumptions=result.assumptions)
    document.headline = [
        ("Machine", machine_line(result.machine)),
        *([("Predicted as", str(result.card.get("id")))] if result.device == "cuda" else []),
        ("Checks", _progress(result)),
        ("Memory", _memory_verdict(result, memory)),
        ("Time", _summary(times)),
    ]
    tables = [_figures("Memory", memory), _figures("Time", times), _unfinished(result)]
    document.brief_tables = [table for table in tables if table.rows]
    document.tables = [table for table in (*tables, _workloads(result), _versions(result)) if table.rows]
    document.records = [check.model_dump() for check in result.checks]
    if result.checks:
        document.chart = lambda axes: _draw(axes, result.checks)
    if any(check.risks_false_fit for check in memory) or any(run.reason for run in result.runs):
        document.closing = [("Report it", "with the file from -o validation.json, which holds nothing personal")]
    if result.device == "cuda" and not all(check.in_range for check in result.checks):
        document.closing.append(("Correct it", "dryfit correct validation.json -o my-card.json"))
    return document


def _progress(result: Validation) -> str:
    statuses = [run.status for run in result.runs] + ["skipped"] * len(result.skipped)
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
    return f"{counts}, in {units.duration(result.elapsed_seconds)}"


def _memory_verdict(result: Validation, memory: list[Check]) -> str:
    risky = {check.name for check in memory if check.risks_false_fit}
    exhausted = {run.name for run in result.runs if run.is_false_fit}
    alarms = [f"UNDERESTIMATED in {units.plural(len(risky), 'check')}"] if risky else []
    alarms += [f"RAN OUT in {units.plural(len(exhausted), 'check')}"] if exhausted else []
    return "; ".join([*alarms, _summary(memory)])


def _summary(checks: list[Check]) -> str:
    if not checks:
        return "not compared"
    median = statistics.median(abs(check.error) for check in checks)
    worst = max(checks, key=lambda check: abs(check.error))
    inside = sum(check.in_range for check in checks)
    return (
        f"{inside} of {len(checks)} inside the claimed range; median error {median:.1%}, "
        f"worst {worst.error:+.1%} ({worst.name})"
    )


def _figures(title: str, checks: list[Check]) -> Table:
    rows = []
    for check in checks:
        spell = units.duration if check.figure == "step_seconds" else units.size
        low, high = _claimed_errors(check)
        figures = spell(check.predicted), spell(check.measured), f"{check.error:+.1%}", f"{low:+.0%} to {high:+.0%}"
        rows.append([check.name, FIGURE_NAMES[check.figure], *figures, _verdict(check)])
    return Table(title, ["Check", "Figure", "Predicted", "Measured", "Error", "Claimed", "Verdict"], rows, (0, 1, 6))


def _claimed_errors(check: Check) -> tuple[float, float]:
    return check.predicted / check.high - 1, check.predicted / check.low - 1


def _verdict(check: Check) -> str:
    if check.in_range:
        return "ok"
    if check.risks_false_fit:
        return "OUTSIDE: less is usable" if check.figure == "capacity_bytes" else "OUTSIDE: underestimated"
    if check.figure == "step_seconds":
        return "outside: ran slower" if check.error < 0 else "outside: ran faster"
    return "outside: on the safe side"


def _unfinished(result: Validation) -> Table:
    rows = [[run.name, run.status, run.reason] for run in result.runs if run.status != "done"]
    rows += [[check.name, "skipped", check.reason] for check in result.skipped]
    return Table("Not finished", ["Check", "Status", "Reason"], rows, (0, 1, 2))


def _workloads(result: Validation) -> Table:
    rows = [[run.name, run.model, shlex.join(run.flags)] for run in result.runs if run.model]
    return Table("What ran", ["Check", "Model", "Flags"], rows, (0, 1, 2))


def _versions(result: Validation) -> Table:
    return Table("Versions", ["Library", "Version"], list(map(list, result.machine.versions.items())), (0, 1))


def _draw(axes: "Axes", checks: list[Check]) -> None:
    """Draw each error as a point, on a bar for the range that was claimed."""
    names = list(dict.fromkeys(check.name for check in checks))[:_DRAWN_CHECKS]
    figures = [figure for figure in FIGURE_NAMES if any(check.figure == figure for check in checks)]
    height = 0.8 / len(figures)
    for number, figure in enumerate(figures):
        shown = [check for check in checks if check.figure == figure and check.name in names]
        rows = [names.index(check.name) - 0.4 + (number + 0.5) * height for check in shown]
        ranges, colour = list(map(_claimed_errors, shown)), PALETTE[_COLOURS[figure]]
        widths, lefts = [100 * (high - low) for low, high in ranges], [100 * low for low, _ in ranges]
        axes.barh(rows, widths, 0.85 * height, lefts, color=colour, alpha=0.25)
        axes.plot([100 * check.error for check in shown], rows, "o", ms=4.5, color=colour, label=FIGURE_NAMES[figure])
    axes.axvline(0, color=INK, linewidth=0.6, zorder=0)
    axes.use_sticky_edges = False
    axes.set_yticks(range(len(names)), [shortened(name, 24) for name in names])
    axes.set(xlabel="Error in %, over the claimed range; left of 0 is an underestimate", ylim=(len(names) - 0.5, -0.5))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4)
