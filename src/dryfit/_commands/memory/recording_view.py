"""Builds the report for measured memory, alone or over a prediction."""

from itertools import groupby
from typing import TYPE_CHECKING

from dryfit._commands.memory.recording_result import Recording
from dryfit._commands.memory.timelines import byte_scale
from dryfit._report import units
from dryfit._report.charts import INK, PALETTE
from dryfit._report.document import Document, document_for
from dryfit._report.views import view_of
from dryfit._results.machine import machine_line

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@view_of(Recording)
def recording_document(recording: Recording) -> Document:
    document = document_for(recording, "measured memory")
    peak = next(sample for sample in recording.timeline if sample.event == "peak")
    growth = recording.growth_bytes_per_step
    document.headline = [
        ("Machine", machine_line(recording.machine)),
        ("Peak allocated", f"{units.size(recording.peak_allocated_bytes)}, in {peak.phase} of step {peak.step}"),
        ("Peak reserved", units.size(recording.peak_reserved_bytes)),
        ("Growth", f"{units.size(growth)} a step" if growth else f"none over {recording.steps} steps"),
    ]
    document.records = [sample.model_dump() for sample in recording.timeline]
    document.chart = lambda axes: _draw(axes, recording)
    return document


def _draw(axes: "Axes", recording: Recording) -> None:
    scale, unit = byte_scale(recording.peak_reserved_bytes)
    steps = [list(run) for _, run in groupby(recording.timeline, lambda sample: sample.step)]
    places = [run[0].step - 1 + index / len(run) for run in steps for index in range(len(run))]
    axes.fill_between(
        places,
        [s.allocated_bytes / scale for s in recording.timeline],
        color=PALETTE[3],
        label="allocated",
        linewidth=0,
    )
    if recording.peak_reserved_bytes != recording.peak_allocated_bytes:
        axes.plot(
            places, [s.reserved_bytes / scale for s in recording.timeline], color=INK, linewidth=1, label="reserved"
        )
    ends = [nbytes / scale for nbytes in recording.step_end_bytes]
    axes.plot(range(1, len(ends) + 1), ends, ".-", color=PALETTE[-1], label="after each step", clip_on=False)
    axes.set(xlabel="Steps", ylabel=unit, xlim=(0, steps[-1][0].step), ylim=(0, None))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3)
