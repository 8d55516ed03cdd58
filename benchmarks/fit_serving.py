"""Fits the constants of an engine's steps, writes them into the package, and reports errors on left-out runs.

    ./run python benchmarks/fit_serving.py MEASUREMENTS

It starts from the priors, so a second run gives the same constants. It takes about three CPU-minutes, after
each model has been traced once.
"""

import argparse
import hashlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import tomlkit
from serving_fit import evaluation
from serving_fit.fitting import converged
from serving_fit.runs import Run, read_model, read_runs

from dryfit._serving.timing.constants import stored_fit
from dryfit._serving.timing.ranges import active_params

ROOT = Path(__file__).parents[1]
CONSTANTS = ROOT / "src/dryfit/_serving/timing/constants.toml"


def coverage(runs: Sequence[Run]) -> dict[str, object]:
    return {
        "capabilities": sorted({run.replica.gpu.capability for run in runs} - {None}),
        "least_watts": min(run.replica.gpu.watts for run in runs),
        "formats": sorted({run.replica.quant for run in runs if run.replica.quant}),
        "least_active_params": min(active_params(run.model) for run in runs),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", type=Path, help="a folder with serving/serving_runs.csv and configs/")
    folder = parser.parse_args().measurements
    data = folder / "serving/serving_runs.csv"
    runs = list(read_runs(data, cache(lambda name: read_model(folder / "configs" / f"{name}.json"))))
    problem = converged(runs)
    results = list(evaluation.left_out_results(runs, problem))
    widths = evaluation.fitted_widths(results)

    document = tomlkit.parse(CONSTANTS.read_text())
    document["data_sha256"] = hashlib.sha256(data.read_bytes()).hexdigest()
    for name, value in problem.solve().items():
        document["constants"][name]["value"] = value
    for kind, by_figure in widths.items():
        document["widths"][kind].update(by_figure)
    document["measured"].update(coverage(runs))
    CONSTANTS.write_text(tomlkit.dumps(document))
    stored_fit.cache_clear()

    table = ROOT / "benchmarks/results/serving.csv"
    evaluation.write_table(table, results, widths)
    evaluation.write_plot(ROOT / "docs/serving-accuracy.png", results)
    print(table.read_text())


if __name__ == "__main__":
    main()
