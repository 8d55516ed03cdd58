"""Builds the report for a split."""

import re
import shlex
from itertools import groupby
from typing import TYPE_CHECKING

from dryfit._commands.split.result import Split, Stage
from dryfit._pipeline.timetable import Slot
from dryfit._report import units
from dryfit._report.charts import PALETTE
from dryfit._report.document import Document, Table, document_for
from dryfit._report.views import view_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MEASURES = {"flops": "FLOPs", "time": "time", "memory": "memory"}
_MAX_LABELLED_STAGES = 16


@view_of(Split)
def split_document(split: Split) -> Document:
    document = document_for(split, f"{len(split.stages)} stages by {_MEASURES[split.by]}")
    document.subtitle = shlex.join(split.workload.replace(at=()).flags())
    step = units.duration(split.step_seconds)
    if split.step_seconds_low and split.step_seconds_high:
        step += f" ({units.duration(split.step_seconds_low)} to {units.duration(split.step_seconds_high)})"
    microbatches = split.workload.micro_batches_per_step
    document.headline = [
        ("Cut before", ",".join(split.cuts) or "nothing"),
        ("Heaviest", f"{split.imbalance:.2f} times the mean{_proof(split)}"),
        ("Step", f"{step}, {units.digits(split.samples_per_second)} samples/s"),
        ("Bubble", f"{split.bubble:.1%}, with {units.plural(microbatches, 'micro-batch', 'es')}"),
    ]
    if split.fits is not None:
        document.headline.append(("Fits", "yes" if split.fits else "no"))
    columns = ["Stage", "Modules", "Params", "FLOPs", "Time", "Peak", "Output"]
    caption = "FLOPs, time and output are for one micro-batch."
    rows = [_row(split, number, stage) for number, stage in enumerate(split.stages)]
    document.tables = [Table("", columns, rows, (0, 1), caption)]
    document.records = [{"stage": number} | stage.model_dump() for number, stage in enumerate(split.stages)]
    shows_timetable = split.timetable and split.step_seconds and (microbatches > 1 or split.workload.mode == "train")
    document.chart = lambda axes: (_draw_timetable if shows_timetable else _draw_stages)(axes, split)
    if shows_timetable and len(split.stages) <= _MAX_LABELLED_STAGES:
        document.text_chart = lambda width: _text_chart(split, width)
    return document


def _proof(split: Split) -> str:
    if split.optimality_gap is None or split.fits is False or split.workload.chunks:
        return ""
    return f", within {split.optimality_gap:.2%} of the least" if split.optimality_gap else "; no cut gives less"


def _row(split: Split, number: int, stage: Stage) -> list[str]:
    return [
        f"{number} {stage.gpu}" if "," in (split.workload.gpu or "") else str(number),
        _module_list(stage.modules),
        units.count(stage.params),
        units.flops(stage.forward_flops + stage.backward_flops),
        units.duration(stage.seconds),
        ("too large: " if stage.fits is False else "") + units.size(stage.peak_bytes),
        units.size(stage.output_bytes),
    ]


def _module_list(names: list[str]) -> str:
    """Format module names, with consecutive numbers as a range and a long list as its two ends."""

    def series(item: tuple[int, str]) -> tuple[str, int | None]:
        numbered = re.fullmatch(r"(.*\.|)(\d{1,9})", item[1])
        return (numbered[1], int(numbered[2]) - item[0]) if numbered else (item[1], None)

    runs = [[name for _, name in run] for _, run in groupby(enumerate(names), series)]
    texts = [run[0] if len(run) == 1 else f"{run[0]}–{run[-1].rpartition('.')[2]}" for run in runs]
    return ", ".join(texts) if len(texts) <= 2 else f"{names[0]} … {names[-1]}"


def _end(slot: Slot) -> float:
    return slot.start_seconds + slot.seconds


def _text_chart(split: Split, width: int) -> list[str]:
    """Draw the timetable in characters. Neighbouring micro-batches differ in height, to tell them apart."""
    columns, total = max(width - 4, 10), max(map(_end, split.timetable))
    rows = [["·"] * columns for _ in split.stages]
    for slot in split.timetable:
        first, last = (round(seconds / total * columns) for seconds in (slot.start_seconds, _end(slot)))
        rows[slot.stage][first:last] = ("▄▃" if slot.phase == "forward" else "▇▆")[slot.microbatch % 2] * (last - first)
    legend = "    ▄ forward  " + ("▇ backward  " if split.workload.mode == "train" else "") + "· waiting"
    return [*(f"{number:>2}  {''.join(row)}" for number, row in enumerate(rows)), legend]


def _draw_timetable(axes: "Axes", split: Split) -> None:
    total, stages = max(map(_end, split.timetable)), len(split.stages)
    edge_width = 0.6 if len(split.timetable) / stages <= 128 else 0
    for (phase, is_later), slots in groupby(
        sorted(split.timetable, key=lambda s: _kind(s, stages)), lambda s: _kind(s, stages)
    ):
        shown = list(slots)
        color = PALETTE[{"forward": (0, 3), "backward": (6, 1)}[phase][is_later]]
        label = f"{phase}, next chunk" if is_later else phase
        rows, lefts, widths = zip(*((s.stage, 1e3 * s.start_seconds, 1e3 * s.seconds) for s in shown), strict=True)
        axes.barh(rows, widths, 0.8, lefts, color=color, label=label, edgecolor="white", linewidth=edge_width)
        for slot in shown:
            if slot.seconds > total * (0.002 + 0.009 * len(str(slot.microbatch))) and stages <= _MAX_LABELLED_STAGES:
                place = 1e3 * (slot.start_seconds + slot.seconds / 2), slot.stage
                ink = "black" if is_later else "white"
                axes.text(*place, str(slot.microbatch), ha="center", va="center", fontsize=7, color=ink)
    schedule = f"{split.workload.schedule}, " if split.workload.schedule else ""
    axes.set(xlim=(0, 1e3 * total), xlabel=f"Milliseconds ({schedule}bubble {split.bubble:.0%})")
    _label_stages(axes, stages)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, columnspacing=1.2, handlelength=1)


def _kind(slot: Slot, stages: int) -> tuple[str, int]:
    return slot.phase, slot.chunk // stages % 2


def _draw_stages(axes: "Axes", split: Split) -> None:
    weights = [stage.weight(split.by) for stage in split.stages]
    mean = sum(weights) / len(weights) or 1
    bars = axes.barh(range(len(weights)), [weight / mean for weight in weights], color=PALETTE[0])
    if len(weights) <= _MAX_LABELLED_STAGES:
        spelled = {"flops": units.flops, "time": units.duration, "memory": units.size}[split.by]
        axes.bar_label(bars, [spelled(weight) for weight in weights], padding=4)
    axes.margins(x=0.12)
    axes.axvline(1, color=PALETTE[-1], linestyle="--", linewidth=1, zorder=0)
    axes.set_xlabel(f"Each stage's {_MEASURES[split.by]}, over the mean")
    _label_stages(axes, len(weights))


def _label_stages(axes: "Axes", stages: int) -> None:
    axes.set_yticks(range(0, stages, -(-stages // _MAX_LABELLED_STAGES)))
    axes.set(ylabel="Stage", ylim=(stages - 0.5, -0.5))
