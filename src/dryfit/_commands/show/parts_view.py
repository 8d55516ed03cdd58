"""Builds the report for an info.json."""

from typing import TYPE_CHECKING

from dryfit._commands.show.result import Parts
from dryfit._report import units
from dryfit._report.charts import INK, PALETTE
from dryfit._report.document import Document, Table, document_of_file
from dryfit._report.views import view_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_BARS = 48


def _shape(sizes: list[int]) -> str:
    return "×".join(str(size or "n") for size in sizes) or "scalar"


@view_of(Parts)
def parts_document(info: Parts) -> Document:
    document = document_of_file(info, f"a model in {units.plural(len(info.parts), 'part')}")
    totals = f"{units.flops(info.flops)} multiply-adds, {units.count(info.params)} parameters"
    heaviest = max(range(len(info.parts)), key=lambda number: info.parts[number].flops)
    by = info.imbalance
    noise_note = ", which is noisy" if info.times_are_noisy else ""
    document.headline = [
        ("In all", f"{totals}, {units.duration(info.seconds)}"),
        ("Input", _shape(info.input_shape)),
        ("Balance", f"part {heaviest} has {by['flops']:.2f} times the mean FLOPs"),
        ("", f"the largest has {by['memory']:.2f} times the mean parameters"),
        ("", f"the slowest takes {by['time']:.2f} times the mean time{noise_note}"),
    ]
    rows = [
        [
            str(number),
            _shape(part.output_shape),
            units.flops(part.flops),
            units.share(part.flops / (info.flops or 1)),
            units.count(part.params),
            units.duration(part.seconds),
            units.share(part.seconds / (info.seconds or 1)),
        ]
        for number, part in enumerate(info.parts)
    ]
    caption = "`dryfit split FILE --parts N` regroups them."
    document.tables = [
        Table("", ["Part", "Output", "FLOPs", "FLOP %", "Params", "Time", "Time %"], rows, (0, 1), caption)
    ]
    document.records = [{"part": number} | part.model_dump() for number, part in enumerate(info.parts)]
    document.chart = lambda axes: _draw(axes, info)
    return document


def _draw(axes: "Axes", info: Parts) -> None:
    count = len(info.parts)
    time_label = "time (noisy)" if info.times_are_noisy else "time"
    measures = (("flops", "FLOPs"), ("params", "parameters"), ("seconds", time_label))
    for index, (name, label) in enumerate(measures):
        multiples = [getattr(part, name) * count / (getattr(info, name) or 1) for part in info.parts]
        if count <= _MAX_BARS:
            places = [number + 0.28 * (index - 1) for number in range(count)]
            axes.bar(places, multiples, 0.28, color=PALETTE[index], label=label)
        else:
            axes.plot(multiples, color=PALETTE[index], label=label, linewidth=1)
    axes.axhline(1, color=INK, linestyle="--", linewidth=0.8)
    axes.locator_params(axis="x", integer=True, nbins=16, min_n_ticks=1)
    axes.set(xlabel="Part", ylabel="Times the mean", xlim=(-0.6, count - 0.4), ylim=(0, None))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3)
