"""The layout of a benchmark."""

from typing import TYPE_CHECKING

from dryfit._record.bench_result import Bench, Machine, Run
from dryfit._report import units
from dryfit._report.charts import INK, PALETTE
from dryfit._report.document import Document, Table, document_for

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LAYERS_SHOWN = 15


def machine_line(machine: Machine) -> str:
    threads = f", {machine.threads} thread{'s' * (machine.threads > 1)}" if machine.device == "cpu" else ""
    return f"{machine.name} ({machine.device}{threads}), {machine.system}, torch {machine.versions.get('torch')}"


def bench_document(bench: Bench) -> Document:
    document = document_for(bench, "measured speed")
    document.headline = [("Machine", machine_line(bench.machine))]
    columns = ["Set-up", "Phase", "Set-up time", "Median", "Samples/s", "µs/sample", "Spread", "Timings"]
    caption = (
        "Spread is half the range between the quartiles. Set-up is the build and the first pass, compiling included."
    )
    document.tables = [Table("", columns, [_row(run) for run in bench.runs], (0, 1), caption)]
    last_phases = {run.set_up: run for run in bench.runs if run.layers}
    document.tables += [_layer_table(run) for run in last_phases.values()]
    document.records = [run.model_dump(exclude={"layers"}) for run in bench.runs]
    if any(run.seconds for run in bench.runs):
        document.chart = lambda axes: _draw(axes, bench)
    return document


def _row(run: Run) -> list[str]:
    rate, low, high = run.samples_per_second, run.microseconds_per_sample_low, run.microseconds_per_sample_high
    if not (rate and low and high and run.median_seconds and run.microseconds_per_sample):
        return [run.set_up, run.phase, "", run.status, "", "", "", ""]
    spread = (high - low) / 2 / run.microseconds_per_sample
    significant = 3 if spread < 0.05 else 2
    return [
        run.set_up,
        run.phase,
        units.duration(run.setup_seconds),
        units.duration(run.median_seconds),
        units.digits(rate, significant),
        units.digits(run.microseconds_per_sample, significant),
        f"±{spread:.1%}",
        str(len(run.seconds)),
    ]


def _layer_table(run: Run) -> Table:
    """The slowest modules that have no timed children."""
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
        f"Slowest layers: {run.set_up}", ["Module", "Kind", "Forward", "Backward", "Share"], rows, (0, 1), caption
    )


def _draw(axes: "Axes", bench: Bench) -> None:
    set_ups = list(dict.fromkeys(run.set_up for run in bench.runs))
    phases = list(dict.fromkeys(run.phase for run in bench.runs))
    height = 0.8 / len(phases)
    for number, phase in enumerate(phases):
        runs = [run for run in bench.runs if run.phase == phase]
        rows = [set_ups.index(run.set_up) - 0.4 + (number + 0.5) * height for run in runs]
        axes.barh(rows, [run.samples_per_second or 0 for run in runs], height, color=PALETTE[number], label=phase)
        for row, run in zip(rows, runs, strict=True):
            high = run.samples_per_second_high or 0
            axes.plot([run.samples_per_second_low or 0, high], [row, row], color=INK, linewidth=1)
            label = units.digits(run.samples_per_second) if run.samples_per_second else run.status
            axes.annotate(label, (high, row), (4, 0), textcoords="offset points", va="center", fontsize=8)
    axes.set_yticks(range(len(set_ups)), set_ups)
    axes.margins(x=0.1)
    axes.set(xlabel="Samples a second (median, with the quartiles)", ylim=(len(set_ups) - 0.5, -0.5), xlim=(0, None))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3)
