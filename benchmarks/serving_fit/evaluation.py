"""Predicts each run with constants that were fitted without its model, its card or its source, and sums up."""

import csv
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from dryfit._report.charts import PALETTE
from dryfit._serving.timing.ranges import kind_of, spreads_with
from serving_fit.fitting import Linearized
from serving_fit.predictions import predict
from serving_fit.runs import COLUMNS, Run

HELD_SHARE = 0.8
# Cards with one chip are left out together.
LEFT_OUT: dict[str, Callable[[Run], str]] = {
    "model": lambda run: run.row["config"],
    "card": lambda run: str(run.replica.gpu.capability),
    "source": lambda run: run.row["dataset"],
}
_TITLES = {
    "tpot": "Time per output token (s)",
    "throughput": "Output tokens a second",
    "ttft": "Time to first token (s)",
}


class Result(NamedTuple):
    left_out: str
    run: Run
    figure: str
    predicted: float

    @property
    def ratio(self) -> float:
        return self.predicted / self.run.measured[self.figure]

    def is_inside(self, widths: dict) -> bool:
        spread = getattr(spreads_with(widths, self.run.model, self.run.replica), self.figure)
        return 1 / spread <= self.ratio <= spread


def left_out_results(runs: Sequence[Run], problem: Linearized) -> Iterator[Result]:
    for left_out, label in LEFT_OUT.items():
        groups = defaultdict(list)
        for run in runs:
            if not run.is_gap:
                groups[label(run)].append(run)
        for name, group in groups.items():
            constants = problem.solve(lambda run, name=name, label=label: label(run) != name)
            for run in group:
                yield from (Result(left_out, run, *pair) for pair in predict(run, constants).figures.items())


def _quantile(results: Sequence[Result], value: Callable[[Result], float], share: float) -> float:
    ordered = sorted(results, key=value)
    weights = np.cumsum([result.run.weight for result in ordered])
    return value(ordered[np.searchsorted(weights, share * weights[-1])])


def fitted_widths(results: Sequence[Result]) -> dict[str, dict[str, float]]:
    """Return the widths that hold most of the runs whose model or card was left out."""
    groups = defaultdict(lambda: defaultdict(list))
    for result in results:
        if result.left_out != "source":
            groups[kind_of(result.run.model)][result.figure].append(result)

    def width(alike: Sequence[Result]) -> float:
        return round(_quantile(alike, lambda result: abs(math.log(result.ratio)), HELD_SHARE), 3)

    widths = {kind: {figure: width(groups[kind][figure]) for figure in COLUMNS} for kind in sorted(groups)}
    for by_figure in widths.values():  # most throughputs are of full, tuned engines, which are the easiest to predict
        by_figure["throughput"] = max(by_figure["throughput"], by_figure["tpot"])
    return widths


def write_table(path: Path, results: Sequence[Result], widths: dict) -> None:
    groups = defaultdict(list)
    for result in results:
        row = result.run.row
        for part in (("all", "all"), ("kind", kind_of(result.run.model)), ("source", row["dataset"])):
            groups[result.left_out, result.figure, *part].append(result)
        if result.left_out == "card":
            groups[result.left_out, result.figure, "card", row["gpu"]].append(result)
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["left_out", "figure", "by", "part", "runs", "bias", "median", "p90", "inside_range"])
        for key, alike in sorted(groups.items()):
            shares = (
                _quantile(alike, lambda result: result.ratio - 1, 0.5),
                *(_quantile(alike, lambda result: abs(result.ratio - 1), share) for share in (0.5, 0.9)),
                np.average([r.is_inside(widths) for r in alike], weights=[r.run.weight for r in alike]),
            )
            writer.writerow([*key, len(alike), *(f"{share:.1%}" for share in shares)])


def write_plot(path: Path, results: Sequence[Result]) -> None:
    picture = Figure(figsize=(12, 4.5), layout="constrained")
    sources = sorted({result.run.row["dataset"] for result in results})
    for axes, (figure, title) in zip(picture.subplots(1, 3), _TITLES.items(), strict=True):
        shown = [result for result in results if (result.left_out, result.figure) == ("model", figure)]
        for source, color in zip(sources, PALETTE, strict=False):
            chosen = [result for result in shown if result.run.row["dataset"] == source]
            points = [r.run.measured[figure] for r in chosen], [r.predicted for r in chosen]
            axes.scatter(*points, s=12, c=color, alpha=0.8, lw=0, label=source)
        values = [value for result in shown for value in (result.predicted, result.run.measured[figure])]
        ends = np.array([min(values) / 1.5, max(values) * 1.5])
        axes.fill_between(ends, ends / 1.3, ends * 1.3, color="black", alpha=0.1, lw=0, zorder=0, label="within 30%")
        axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends, title=title, xlabel="Measured")
    picture.axes[0].set_ylabel("Predicted, with the model left out")
    picture.axes[0].legend(frameon=False, markerscale=1.5, fontsize=9)
    picture.savefig(path, dpi=100)
