"""Builds the report for a memory estimate."""

import math
from itertools import groupby, pairwise
from typing import TYPE_CHECKING

from dryfit._commands.memory.remedies_view import remedy_table
from dryfit._commands.memory.result import Contents, Memory, TimelinePoint
from dryfit._commands.memory.timelines import aligned_positions, byte_scale, downsampled, text_chart_of
from dryfit._report import units
from dryfit._report.charts import INK, PALETTE
from dryfit._report.document import Document, Table, document_for
from dryfit._report.lengths import lengths_lines
from dryfit._report.views import view_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TENSORS_SHOWN = 5
_MAX_PHASES_A_STEP = 12
_MODULES_SHOWN = 6
_OBJECTIVE_COLORS = ("#332288", "#ddcc77")  # of a reference model and of vLLM; the palette's last is for limits


@view_of(Memory)
def memory_document(memory: Memory) -> Document:
    document = document_for(memory, "memory")
    place = f" at {memory.peak_module}" if memory.peak_module else ""
    document.headline = [
        ("Peak allocated", f"{units.size(memory.peak_allocated_bytes)}, in {memory.peak_phase}{place}"),
        ("Peak reserved", units.size(memory.peak_reserved_bytes)),
        ("Fits", _verdict(memory)),
        *lengths_lines(memory),
    ]
    if memory.host_bytes:
        document.headline.append(("Host memory", f"{units.size(memory.host_bytes)} on each machine"))
    if (measured := memory.measured) is not None:
        error = memory.peak_allocated_bytes / (measured.peak_allocated_bytes or 1) - 1
        peak = f"{units.size(measured.peak_allocated_bytes)} allocated on {measured.machine.name}"
        document.headline.append(("Measured", f"{peak} ({measured.machine.device}); the prediction is {error:+.1%}"))
        document.assumptions = [*memory.assumptions, *(f"Measured: {note}" for note in measured.assumptions)]
    for label, largest in (("Largest batch", memory.max_batch), ("Longest length", memory.max_seq)):
        if largest is not None:
            document.headline.append((label, f"{largest:,}" if largest else "none fits"))

    parts = {name.replace("_", " "): nbytes for name, nbytes in memory.breakdown.model_dump().items() if nbytes}
    rows = [[name, units.size(nbytes), units.share(nbytes / sum(parts.values()))] for name, nbytes in parts.items()]
    tensors = [
        [units.size(t.bytes), t.role, t.module or "(model or loss)", t.op or "", _layout(t.shape, t.dtype)]
        for t in memory.largest_tensors[:_TENSORS_SHOWN]
    ]
    document.tables = [
        Table("At the peak", ["Holds", "Size", "Share"], rows),
        Table("Largest tensors then", ["Size", "Role", "Module", "Made by", "Shape"], tensors, (1, 2, 3, 4)),
    ]
    weights = [] if "weights" in memory.workload.offload else memory.weights_by_module  # which counts the GPU's
    if len(weights) > 1 or any(part.trained_bytes and part.frozen_bytes for part in weights):
        document.tables.insert(1, _weights_table(memory))
    if memory.remedies:
        document.tables.append(remedy_table(memory))
    document.records = [point.model_dump() for point in memory.timeline]
    document.chart = lambda axes: _draw(axes, memory)
    document.text_chart = lambda width: _text_chart(memory, width)
    return document


def _weights_table(memory: Memory) -> Table:
    parts = [
        (part.module or "(the model's own)", part.trained_bytes, part.frozen_bytes) for part in memory.weights_by_module
    ]
    parts.sort(key=lambda part: -part[1] - part[2])
    if len(parts) > _MODULES_SHOWN:
        names, trained, frozen = zip(*parts[_MODULES_SHOWN - 1 :], strict=True)
        parts[_MODULES_SHOWN - 1 :] = [(f"({len(names)} others)", sum(trained), sum(frozen))]
    if memory.workload.mode != "train":
        return Table("Weights", ["Module", "Size"], [[name, units.size(frozen)] for name, _, frozen in parts])
    rows = [[name, *(units.size(nbytes) if nbytes else "" for nbytes in sizes)] for name, *sizes in parts]
    return Table("Weights", ["Module", "Trained", "Frozen"], rows)


def _layout(shape: list[int] | None, dtype: str | None) -> str:
    return "" if shape is None else f"{units.shape(shape)} {dtype}"


def _verdict(memory: Memory) -> str:
    if memory.headroom_bytes is None or memory.capacity_bytes is None:
        return "add --gpu to find out"
    capacity = f"the {units.size(memory.capacity_bytes)} that {memory.workload.gpu} leaves after its context"
    if memory.fits:
        return f"yes, with {units.size(memory.headroom_bytes)} to spare of {capacity}"
    return f"no, by {units.size(-memory.headroom_bytes)} over {capacity}"


def _widened(memory: Memory) -> list[TimelinePoint]:
    """Repeat the optimizer's few points, so that its phase is wide enough to see beside forward and backward."""
    copies = max(len(memory.timeline) // (60 * memory.steps), 1)
    return [point for point in memory.timeline for _ in range(copies if point.phase == "optimizer" else 1)]


def _spans(points: list[TimelinePoint]) -> list[tuple[int, str, int, int]]:
    """Return each run of one phase as (step, phase, first point, last point), or each step if those are too many."""
    changes = sum(before.phase != after.phase for before, after in pairwise(points))
    by_step = changes > _MAX_PHASES_A_STEP * points[-1].step
    runs = groupby(enumerate(points), lambda item: (item[1].step, "step" if by_step else item[1].phase))
    return [(step, phase, (span := list(run))[0][0], span[-1][0]) for (step, phase), run in runs]


def _text_chart(memory: Memory, width: int) -> list[str]:
    points = _widened(memory)
    lines = text_chart_of([point.allocated_bytes for point in points], width)
    indent = lines[0].index("│") + 1
    columns = len(lines[0]) - indent
    legend = ""
    for step, phase, first, last in _spans(points):
        name = f"{phase} {step}" if memory.steps > 1 else phase
        if (last - first) * columns // len(points) > len(name):
            legend = legend.ljust(first * columns // len(points)) + name
    return [*lines, " " * indent + legend]


def _draw(axes: "Axes", memory: Memory) -> None:
    points = _widened(memory)
    priorities = [math.inf if point.event == "peak" else point.allocated_bytes for point in points]
    points = [points[place] for place in downsampled(priorities)]
    scale, unit = byte_scale(memory.peak_reserved_bytes)
    positions = range(len(points))
    colors = dict(zip(Contents.model_fields, (*PALETTE[:-1], *_OBJECTIVE_COLORS), strict=True))
    layers = {name: [getattr(point.contents, name) / scale for point in points] for name in colors}
    layers = {name: values for name, values in layers.items() if any(values)}
    labels = [name.replace("_", " ") for name in layers]
    axes.stackplot(positions, *layers.values(), labels=labels, colors=[colors[name] for name in layers], linewidth=0)
    reserved = [point.reserved_bytes / scale for point in points]
    axes.step(positions, reserved, where="post", color=INK, linewidth=1, label="reserved")
    peak = next(index for index, point in enumerate(points) if point.event == "peak")
    label = f"peak, {units.size(memory.peak_allocated_bytes)}"
    axes.plot([peak], [memory.peak_allocated_bytes / scale], "o", color=INK, markersize=4, label=label, clip_on=False)

    highest = memory.peak_reserved_bytes
    if memory.measured is not None:
        samples, highest = memory.measured.timeline, max(highest, memory.measured.peak_allocated_bytes)
        heights = [sample.allocated_bytes / scale for sample in samples]
        axes.plot(aligned_positions(samples, points), heights, color=PALETTE[-1], linewidth=1.3, label="measured")
    if memory.capacity_bytes is not None:
        # A limit far above the curve would flatten it, so then only the legend gives it.
        is_shown = memory.capacity_bytes < 4 * highest
        label = f"{memory.workload.gpu} limit, {units.size(memory.capacity_bytes)}{'' if is_shown else ' (off scale)'}"
        axes.axhline(memory.capacity_bytes / scale, color=PALETTE[-1], linestyle="--", label=label)
        if is_shown:
            highest = max(highest, memory.capacity_bytes)
    wide = [span for span in _spans(points) if span[3] - span[2] > len(points) / 70]
    for _, _, first, _ in wide[1:]:
        axes.axvline(first, color=INK, linewidth=0.5, alpha=0.4)
    is_crowded = len(wide) > 6
    names = [
        ("" if is_crowded else "opt.") if phase == "optimizer" else f"{phase[0] if is_crowded else phase} {step}"
        for step, phase, _, _ in wide
    ]
    axes.set_xticks([(first + last) / 2 for _, _, first, last in wide], names)
    axes.tick_params(axis="x", length=0)
    axes.set(xlim=(0, max(len(points) - 1, 1)), ylim=(0, 1.06 * max(highest, 1) / scale), ylabel=unit)
    handles, names = axes.get_legend_handles_labels()
    axes.legend(handles[::-1], names[::-1], loc="upper left", bbox_to_anchor=(1, 1))
