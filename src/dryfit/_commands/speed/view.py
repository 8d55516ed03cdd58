"""Builds the report for a speed prediction."""

from typing import TYPE_CHECKING

from dryfit._report import units
from dryfit._report.charts import PALETTE
from dryfit._report.document import Document, Table, document_for
from dryfit._report.lengths import lengths_lines
from dryfit._report.views import view_of
from dryfit._results.speed import Speed

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BOUNDS = {
    "compute": "the GPU's arithmetic",
    "memory": "the GPU's memory bandwidth",
    "host": "the host launching kernels; a larger batch or --compile helps",
    "communication": "communication; a larger batch or --accumulate may help",
    "offload": "offloading; a larger batch may help",
}
_WAITS = {
    "host": "waiting for the host",
    "communication": "waiting for other GPUs",
    "offload": "waiting for offloading",
    "pipeline": "waiting for other stages",
}


@view_of(Speed)
def speed_document(speed: Speed) -> Document:
    document = document_for(speed, "predicted speed")
    low, high = units.duration(speed.step_seconds_low), units.duration(speed.step_seconds_high)
    throughput = f"{units.digits(speed.samples_per_second)} samples/s"
    if speed.tokens_per_second:
        throughput += f", {units.digits(speed.tokens_per_second)} tokens/s"
    document.headline = [
        ("Step", f"{units.duration(speed.step_seconds)} (4 in 5 real runs take {low} to {high})"),
        ("Throughput", throughput),
        *lengths_lines(speed),
    ]
    for label, seconds in (("First token", speed.first_token_seconds), ("Each later one", speed.next_token_seconds)):
        if seconds is not None:
            document.headline.append((label, units.duration(seconds)))
    if speed.host_bytes:
        document.headline.append(("Host memory", f"{units.size(speed.host_bytes)} on each machine"))
    if speed.bubble is not None:
        document.headline.append(("Bubble", f"{speed.bubble:.1%} of the GPUs' time; `dryfit split` draws it"))
    document.headline += [
        ("Bound by", _BOUNDS[speed.bound]),
        ("MFU", f"{speed.mfu:.1%}"),
        ("Energy", f"{units.digits(speed.joules_per_sample, 2)} J a sample"),
    ]
    for column, parts in (("Phase", speed.seconds_by_phase), ("Kind of op", speed.seconds_by_kind)):
        shown = {name: seconds for name, seconds in parts.items() if seconds >= 0.0005 * speed.step_seconds}
        rows = [[_WAITS.get(n, n), units.duration(s), units.share(s / speed.step_seconds)] for n, s in shown.items()]
        document.tables.append(Table("", [column, "Time", "Share"], rows))
        document.records += [{"by": column.split()[0].lower(), "name": n, "seconds": s} for n, s in parts.items()]
    document.closing = [("To serve", speed.serve_command)] if speed.serve_command else []
    document.chart = lambda axes: _draw(axes, speed)
    return document


def _draw(axes: "Axes", speed: Speed) -> None:
    parts = speed.seconds_by_kind
    colors = [PALETTE[1] if name in _WAITS else PALETTE[0] for name in parts]
    bars = axes.barh([_WAITS.get(name, name) for name in parts], [1e3 * s for s in parts.values()], color=colors)
    axes.bar_label(bars, [units.share(seconds / speed.step_seconds) for seconds in parts.values()], padding=3)
    axes.invert_yaxis()
    axes.set_xlabel(f"Milliseconds of a step of {units.duration(speed.step_seconds)} on {speed.workload.gpu}")
