"""The layout of measured memory, alone or over a prediction."""

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from dryfit._record.recording_result import Recording, Sample
from dryfit._report import units
from dryfit._report.bench_report import machine_line
from dryfit._report.charts import INK, PALETTE
from dryfit._report.document import Document, document_for

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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


def byte_scale(nbytes: float) -> tuple[int, str]:
    return (2**30, "GiB") if nbytes >= 2**30 else (2**20, "MiB")


def places_among(samples: Sequence[Sample], reference: Sequence[Sample]) -> list[float]:
    """Where each sample falls among another timeline's: as far through the same phase of the same step."""

    def phase_of(sample: Sample) -> tuple[int, str]:
        return sample.step, "forward" if sample.phase in ("prefill", "decode") else sample.phase

    def stretches(points: Sequence[Sample]) -> list[tuple[tuple[int, str], list[int]]]:
        return [(key, list(run)) for key, run in groupby(range(len(points)), lambda index: phase_of(points[index]))]

    places: list[float] = []
    unmatched = stretches(reference)
    for key, own in stretches(samples):
        if any(key == other for other, _ in unmatched):
            unmatched = unmatched[[other for other, _ in unmatched].index(key) :]
            theirs = unmatched.pop(0)[1]
            places += np.linspace(theirs[0], theirs[-1], len(own)).tolist()
        else:
            places += [np.nan] * len(own)
    return places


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
