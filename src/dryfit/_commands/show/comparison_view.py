"""Builds the report for a comparison."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from dryfit._base.printable import printable
from dryfit._commands.memory.recording_result import Recording, module_samples
from dryfit._commands.memory.result import Memory
from dryfit._commands.memory.timelines import aligned_positions, byte_scale, downsampled
from dryfit._commands.show.comparison_result import Comparison, Ratio
from dryfit._commands.show.result import MemoryLog
from dryfit._report import units
from dryfit._report.charts import INK, PALETTE
from dryfit._report.document import Document, Table, shortened
from dryfit._report.views import view_of
from dryfit._results.base import Answer

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SPELLED: dict[str, Callable[[float], str]] = {
    "seconds": units.duration,
    "bytes": units.size,
    "flops": units.flops,
    "count": units.count,
    "usd": units.dollars,
    "number": lambda value: units.digits(value, 4),
}
_DRAWN_ROWS = 16


@view_of(Comparison)
def comparison_document(comparison: Comparison, sources: tuple[Answer, Answer] | None = None) -> Document:
    """Build the comparison's document. Given the two `sources`, it draws memory as two timelines."""
    document = Document("Comparison", warnings=comparison.warnings, assumptions=comparison.assumptions)
    document.headline = [("A", comparison.a), ("B", comparison.b)]
    if comparison.fail_over is not None:
        count = sum(row.is_regression for row in comparison.rows)
        regressions = units.plural(count, "regression") if count else "no regression"
        verdict = f"{regressions} over {comparison.fail_over:g}% beyond the noise"
        document.headline.append(("Failed" if comparison.failed else "Passed", verdict))
    columns = ["Figure", "A", "B", "B / A", "Range", "B is"]
    document.tables = [Table("", columns, [_row(row) for row in comparison.rows], (0, 5))]
    document.records = [row.model_dump() for row in comparison.rows]
    timelines = [source for source in sources or () if isinstance(source, Memory | Recording | MemoryLog)]
    if timelines:
        document.chart = lambda axes: _draw_timelines(axes, comparison, timelines)
    elif any(row.ratio is not None for row in comparison.rows):
        document.chart = lambda axes: _draw_ratios(axes, comparison)
    return document


def _row(row: Ratio) -> list[str]:
    values = ["out of memory" if value is None else _SPELLED[row.unit](value) for value in (row.a, row.b)]
    if row.ratio is None or row.ratio_low is None or row.ratio_high is None:
        return [row.name, *values, "", "", "worse" if row.is_regression else ""]
    verdict = "worse" if row.ratio_low > 1 else "better" if row.ratio_high < 1 else "no different"
    spread = f"{row.ratio_low:.2f}–{row.ratio_high:.2f}" if row.ratio_low != row.ratio_high else ""
    return [row.name, *values, f"{row.ratio:.3f}", spread, verdict]


def _labels(comparison: Comparison) -> list[str]:
    """Return the legend's labels, with long paths cut to their ends."""
    names = {"A": comparison.a, "B": comparison.b}
    return [printable(f"{side}: {'…' if len(name) > 30 else ''}{name[-30:]}") for side, name in names.items()]


def _draw_timelines(axes: "Axes", comparison: Comparison, results: list[Memory | Recording | MemoryLog]) -> None:
    """Draw both timelines, aligned by phase. A log has no phases, so with one they are drawn by sample."""
    scale, unit = byte_scale(max(result.peak_allocated_bytes for result in results))
    timelines = [result.timeline for result in results if not isinstance(result, MemoryLog)]
    for name, result, color in zip(_labels(comparison), results, PALETTE, strict=False):
        if isinstance(result, MemoryLog) or len(timelines) < len(results):
            sizes = result.allocated_bytes if isinstance(result, MemoryLog) else module_samples(result.timeline)
            places: Sequence[float] = range(len(sizes))
        else:
            sizes = [sample.allocated_bytes for sample in result.timeline]
            places = aligned_positions(result.timeline, timelines[0])
        shown = downsampled(sizes)
        axes.plot([places[i] for i in shown], [sizes[i] / scale for i in shown], color=color, label=name)
    axes.set(xticks=[], xlabel="Module by module, through each step", ylabel=f"Allocated {unit}", ylim=(0, None))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2)


def _draw_ratios(axes: "Axes", comparison: Comparison) -> None:
    rows = [row for row in comparison.rows if row.ratio is not None]
    rows = sorted(rows, key=lambda row: -abs((row.ratio or 0) - 1))[:_DRAWN_ROWS] if len(rows) > _DRAWN_ROWS else rows
    places = range(len(rows))
    axes.barh(places, [1] * len(rows), 0.8, color=PALETTE[5], alpha=0.45, label=_labels(comparison)[0])
    axes.barh(places, [row.ratio or 0 for row in rows], 0.45, color=PALETTE[0], label=_labels(comparison)[1])
    for place, row in zip(places, rows, strict=True):
        axes.plot([row.ratio_low or 0, row.ratio_high or 0], [place, place], color=INK, linewidth=1)
        axes.annotate(f"{row.ratio:.2f}", (row.ratio_high or 0, place), (4, 0), textcoords="offset points", va="center")
    if comparison.fail_over is not None:
        axes.axvline(1 + comparison.fail_over / 100, color=PALETTE[-1], linestyle="--", linewidth=1)
    axes.set_yticks(places, [shortened(row.name.removesuffix(", a sample")) for row in rows])
    axes.margins(x=0.1)
    axes.set(xlabel="As a multiple of A; less is better", ylim=(len(rows) - 0.5, -0.5), xlim=(0, None))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
