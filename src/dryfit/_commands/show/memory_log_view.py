"""Builds the report for a memory log."""

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from dryfit._commands.memory.timelines import byte_scale, downsampled, text_chart_of
from dryfit._commands.show.result import MemoryLog
from dryfit._report import units
from dryfit._report.charts import INK, PALETTE
from dryfit._report.document import Document, Table, document_of_file
from dryfit._report.views import view_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BRIEF_STEPS = 12
_MARKED_STEPS = 40


def _change(nbytes: int) -> str:
    return f"+{units.size(nbytes)}" if nbytes > 0 else units.size(nbytes)


@view_of(MemoryLog)
def memory_log_document(log: MemoryLog) -> Document:
    document = document_of_file(log, "measured memory")
    numbers: Sequence[int | None] = [
        n for n, step in enumerate(log.steps, 1) for _ in range(min(step.samples, log.samples))
    ]
    numbers = numbers or [None] * len(log.allocated_bytes)
    peak = log.allocated_bytes.index(log.peak_allocated_bytes)
    place = f"at sample {peak + 1:,} of {log.samples:,}" + (f", in step {numbers[peak]}" if log.steps else "")
    document.headline = [("Peak", f"{log.peak_allocated_bytes / 2**20:,.1f} MiB, {place}")]
    if log.steps:
        document.headline += [("Steps", _steps(log)), *(("" if n else "Growth", x) for n, x in enumerate(_growth(log)))]
        rows = [
            [
                f"{number:,}",
                f"{step.samples:,}",
                *(f"{nbytes / 2**20:,.1f}" for nbytes in (step.first_bytes, step.peak_bytes, step.last_bytes)),
                "" if step.growth_bytes is None else f"{step.growth_bytes / 2**20:+,.1f}",
            ]
            for number, step in enumerate(log.steps, start=1)
        ]
        columns = ["Step", "Samples", "First", "Peak", "Last", "Growth"]
        caption = "In MiB. Growth is from the start of the step before."
        document.tables = [Table("", columns, rows, (), caption)]
        if len(rows) > _BRIEF_STEPS:
            ends = [*rows[: _BRIEF_STEPS // 2], ["…"] + [""] * 5, *rows[-_BRIEF_STEPS // 2 :]]
            document.brief_tables = [Table("", columns, ends, (), caption)]
    document.records = [
        {"sample": index + 1, "step": number, "allocated_bytes": nbytes}
        for index, (number, nbytes) in enumerate(zip(numbers, log.allocated_bytes, strict=True))
    ]
    document.chart = lambda axes: _draw(axes, log)
    document.text_chart = lambda width: text_chart_of(log.allocated_bytes, width)
    return document


def _steps(log: MemoryLog) -> str:
    if log.samples_per_step is None:
        return f"{len(log.steps):,}, as the file numbers them"
    whole, rest = divmod(log.samples, log.samples_per_step)
    partial = f", and {rest:,} samples of one more" if rest else ""
    return f"{whole:,} of {units.plural(log.samples_per_step, 'sample')}{partial}"


def _growth(log: MemoryLog) -> list[str]:
    first = next((step.growth_bytes for step in log.steps[1:2]), None)
    lines = [] if first is None else [f"{_change(first)} over the first step, which makes any gradients and state"]
    if log.growth_bytes_per_step is None:
        return [*lines, "too few steps to tell whether it keeps growing"]
    if log.growth_bytes_per_step:
        return [*lines, f"{_change(log.growth_bytes_per_step)} a step after that"]
    later = log.steps[-1].first_bytes - log.steps[1].first_bytes
    return [*lines, f"{_change(later)} in all after that, but it does not keep rising" if later else "none after that"]


def _draw(axes: "Axes", log: MemoryLog) -> None:
    scale, unit = byte_scale(log.peak_allocated_bytes)
    places = downsampled(log.allocated_bytes)
    heights = [log.allocated_bytes[place] / scale for place in places]
    axes.fill_between([place + 1 for place in places], heights, color=PALETTE[3], linewidth=0, label="allocated")
    starts = list(accumulate((step.samples for step in log.steps[:-1]), initial=1))
    if 1 < len(starts) <= len(places):
        levels = [step.first_bytes / scale for step in log.steps]
        style = "o" if len(starts) <= _MARKED_STEPS else "-"
        axes.plot(
            starts,
            levels,
            style,
            color=PALETTE[-1],
            linewidth=1,
            markersize=4,
            clip_on=False,
            label="each step's start",
        )
    peak, top = log.allocated_bytes.index(log.peak_allocated_bytes) + 1, log.peak_allocated_bytes
    axes.plot(peak, top / scale, "o", color=INK, markersize=4, clip_on=False, label=f"peak, {units.size(top)}")
    axes.set(xlabel="Sample", ylabel=unit, xlim=(1, max(log.samples, 2)), ylim=(0, 1.06 * max(top, 1) / scale))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3)
