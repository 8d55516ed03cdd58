"""Writes the errors on left-out runs as a table and a plot."""

import csv
import math
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from dryfit._report.charts import PALETTE
from speed_fit.evaluation import Prediction

NEUSIGHT_PEERS = ("neusight", "roofline", "habitat", "li")


def _row(
    left_out: str, table: str, part: str, errors: list[float], predictions: list[Prediction], ranges: dict
) -> dict:
    sizes = np.abs(errors)
    figures = {
        "bias": np.median(errors),
        "median": np.median(sizes),
        "mean": sizes.mean(),
        "p90": np.quantile(sizes, 0.9),
    }
    if predictions:
        figures["inside_range"] = np.mean([p.is_inside(ranges) for p in predictions])
        figures["range"] = math.expm1(np.median([p.width(ranges) for p in predictions]))
    cells = {"left_out": left_out, "table": table, "part": part, "runs": len(errors)}
    return cells | {name: f"{value:.1%}" for name, value in figures.items()}


def write_table(path: Path, predictions: list[Prediction], ranges: dict, scaling: dict[str, list[float]]) -> None:
    groups = defaultdict(list)
    for p in predictions:
        groups[p.left_out, "all", "all"].append(p)
        for part in ("all", p.run.options["gpu"]):
            groups[p.left_out, p.run.table, part].append(p)
    rows = [_row(*key, [p.error for p in members], members, ranges) for key, members in sorted(groups.items())]
    for peer in NEUSIGHT_PEERS:
        column = f"pred_{peer}_ms"
        shared = [p for p in groups["group", "neusight", "all"] if p.run.row[column]]
        errors = [float(p.run.row[column]) / 1000 / p.run.seconds - 1 for p in shared]
        rows.append(_row("group", "neusight", f"{peer}'s own predictions", errors, [], ranges))
        rows.append(_row("group", "neusight", f"dryfit on {peer}'s rows", [p.error for p in shared], shared, ranges))
    rows += [_row("never fitted", "lambda DDP scaling", link, errors, [], ranges) for link, errors in scaling.items()]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    print(path.read_text())


def write_plot(path: Path, predictions: list[Prediction]) -> None:
    figure = Figure(figsize=(10, 5), layout="constrained")
    tables = sorted({p.run.table for p in predictions}, key=lambda table: (not table.startswith("timm"), table))
    titles = {"group": "Model family or size left out", "card": "Card left out"}
    for axes, (kind, title) in zip(figure.subplots(1, 2, sharex=True, sharey=True), titles.items(), strict=True):
        for table, color in zip(tables, PALETTE, strict=True):
            chosen = [p for p in predictions if (p.left_out, p.run.table) == (kind, table)]
            style = {"s": 3, "alpha": 0.4} if table.startswith("timm") else {"s": 14, "alpha": 0.9}
            axes.scatter(
                [p.run.seconds for p in chosen], [p.seconds for p in chosen], c=color, lw=0, label=table, **style
            )
        ends = np.array([1e-3, 1e2])
        axes.fill_between(ends, ends / 1.2, ends * 1.2, color="black", alpha=0.1, lw=0, zorder=0, label="within 20%")
        axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends, title=title, xlabel="Measured step (s)")
    figure.axes[0].set_ylabel("Predicted step (s)")
    figure.axes[0].legend(frameon=False, markerscale=2, fontsize=9)
    figure.savefig(path, dpi=110)
