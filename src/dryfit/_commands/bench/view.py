"""Builds the report for a benchmark."""

from typing import TYPE_CHECKING, NamedTuple

from dryfit._commands.bench.result import Bench, Run
from dryfit._report import units
from dryfit._report.charts import INK, PALETTE
from dryfit._report.document import Document, Table, document_for, shortened
from dryfit._report.views import view_of
from dryfit._results.machine import machine_line

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LAYERS_SHOWN = 15
_DRAWN_CASES = 16


@view_of(Bench)
def bench_document(bench: Bench) -> Document:
    document = document_for(bench, "measured speed")
    document.headline = [("Machine", machine_line(bench.machine))]
    columns = ["Case", "Phase", "Set-up time", "Median", "Samples/s", "µs/sample", "Spread", "Timings"]
    caption = (
        "Spread is half the range between the quartiles. Set-up is the build and the first pass, compiling included."
    )
    document.tables = [Table("", columns, [_row(run) for run in bench.runs], (0, 1), caption)]
    last_phases = {run.label: run for run in bench.runs if run.layers}
    document.tables += [_layer_table(run) for run in last_phases.values()]
    document.records = [run.model_dump(exclude={"layers"}) for run in bench.runs]
    if any(run.seconds for run in bench.runs):
        document.chart = lambda axes: _draw(axes, bench)
    return document


def _row(run: Run) -> list[str]:
    rate, low, high = run.samples_per_second, run.microseconds_per_sample_low, run.microseconds_per_sample_high
    if not (rate and low and high and run.median_seconds and run.microseconds_per_sample):
        return [run.label, run.phase, "", run.status, "", "", "", ""]
    spread = (high - low) / 2 / run.microseconds_per_sample
    significant = 3 if spread < 0.05 else 2
    return [
        run.label,
        run.phase,
        units.duration(run.setup_seconds),
        units.duration(run.median_seconds),
        units.digits(rate, significant),
        units.digits(run.microseconds_per_sample, significant),
        f"±{spread:.1%}",
        str(len(run.seconds)),
    ]


def _layer_table(run: Run) -> Table:
    """Tabulate the slowest leaf modules."""
    parents = {
        layer.name.rsplit(".", depth)[0] for layer in run.layers for depth in range(1, layer.name.count(".") + 1)
    }
    totals = {layer: layer.forward_seconds + (layer.backward_seconds or 0) for layer in run.layers}
    leaves = [layer for layer in run.layers if layer.name and layer.name not in parents] or run.layers
    rows = [
        [
            layer.name or "(model)",
            layer.kind,
            units.duration(layer.forward_seconds),
            "" if layer.backward_seconds is None else units.duration(layer.backward_seconds),
            units.share(totals[layer] / (max(totals.values()) or 1)),
        ]
        for layer in sorted(leaves, key=lambda layer: -totals[layer])[:_LAYERS_SHOWN]
    ]
    caption = f"Of {len(leaves)} layers; --json has every module." if len(leaves) > _LAYERS_SHOWN else ""
    return Table(
        f"Slowest layers: {run.label}", ["Module", "Kind", "Forward", "Backward", "Share"], rows, (0, 1), caption
    )


class Rate(NamedTuple):
    label: str
    phase: str
    samples_per_second: float | None
    low: float | None = None
    high: float | None = None
    status: str = ""


def _draw(axes: "Axes", bench: Bench) -> None:
    rates = [
        Rate(r.label, r.phase, r.samples_per_second, r.samples_per_second_low, r.samples_per_second_high, r.status)
        for r in bench.runs
    ]
    draw_rates(axes, rates, "Samples a second (median, with the quartiles)")


def draw_rates(axes: "Axes", rates: list[Rate], title: str) -> None:
    """Draw a group of bars for each case, with a colour for each phase."""
    all_cases = list(dict.fromkeys(rate.label for rate in rates))
    cases = all_cases[:_DRAWN_CASES]
    phases = list(dict.fromkeys(rate.phase for rate in rates))[: len(PALETTE)]
    height = 0.8 / len(phases)
    for number, phase in enumerate(phases):
        shown = [rate for rate in rates if rate.phase == phase and rate.label in cases]
        rows = [cases.index(rate.label) - 0.4 + (number + 0.5) * height for rate in shown]
        widths = [rate.samples_per_second or 0 for rate in shown]
        axes.barh(rows, widths, height, color=PALETTE[number], label=shortened(phase, 24))
        for row, width, rate in zip(rows, widths, shown, strict=True):
            if rate.low and rate.high:
                axes.plot([rate.low, rate.high], [row, row], color=INK, linewidth=1)
            label = units.digits(width) if width else rate.status
            axes.annotate(label, (rate.high or width, row), (4, 0), textcoords="offset points", va="center", fontsize=8)
    axes.set_yticks(range(len(cases)), [shortened(label, 52) for label in cases])
    axes.margins(x=0.1)
    if cases != all_cases:
        title += f"; the first {len(cases)} of {len(all_cases):,}"
    axes.set(xlabel=title, ylim=(len(cases) - 0.5, -0.5), xlim=(0, None))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3)
