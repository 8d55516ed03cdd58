"""Fits the time model, writes its constants into the package, and reports its errors on left-out runs.

    ./run python benchmarks/fit_speed.py MEASUREMENTS --traces FOLDER
    ./run python benchmarks/fit_speed.py MEASUREMENTS --check

It fits nine times: five without a fifth of the model families, three without a third of the cards, and once with
everything, which is what ships. Tracing takes about 20 minutes on two cores, once; the rest about 20.
"""

import argparse
import gc
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from speed_fit import evaluation, provenance, summary
from speed_fit.dataset import Sample, by_model, load_samples
from speed_fit.fitting import System, fit, fit_collectives, fit_system
from speed_fit.folds import Fold, folds_of

from dryfit._estimate.timing.constants_file import constants_text
from dryfit._estimate.timing.kernel_time import fitted_constants

ROOT = Path(__file__).parents[1]
SAMPLES: list[Sample] = []  # workers inherit them, which spares copying gigabytes


def fit_without(fold: Fold, system: System) -> dict:
    kept = [sample for sample in SAMPLES if not fold.leaves_out(sample.group, sample.gpu)]
    return fit(kept, system) | {"range": evaluation.unfitted_ranges(kept)}


def check(measurements: Path) -> None:
    record = fitted_constants()["data"]
    if differences := provenance.differences(measurements, record):
        sys.exit("\n".join(differences))
    print(f"All {len(record['sha256'])} files have the stored hashes.")
    if not record["hashed_at_fit"]:
        print("Those were taken after the fit, so they do not prove that it read these files.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", type=Path)
    parser.add_argument("--traces", type=Path, default=ROOT / "build/traces", help="where traces are kept")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--check", action="store_true", help="only compare the measurements with the stored hashes")
    options = parser.parse_args()
    if options.check:
        check(options.measurements)
        return
    data = provenance.data_record(options.measurements)
    if missing := [name for name, found in data["sha256"].items() if found is None]:
        parser.error(f"{options.measurements / 'speed'} lacks {', '.join(missing)}. See docs/refitting.md.")
    options.traces.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    gc.set_threshold(200_000, 50, 100)  # millions of small objects would keep the collector busy

    SAMPLES.extend(load_samples(options.measurements, options.traces, options.jobs))
    folds = folds_of(SAMPLES)
    runs = [sample.run for sample in SAMPLES if sample.run and sample.table != "lambda"]
    fitter = partial(fit_without, system=fit_system(SAMPLES, fit_collectives(options.measurements)))
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        shipped, *trials = pool.map(fitter, [Fold("group", frozenset()), *folds])
        predictor = partial(evaluation.predict, folder=options.traces, fits=list(zip(folds, trials, strict=True)))
        predictions = [p for group in pool.map(predictor, by_model(runs), chunksize=8) for p in group]

    shipped["range"] |= evaluation.fitted_widths(predictions)
    (ROOT / "src/dryfit/_estimate/timing/constants.json").write_text(constants_text(shipped, data))
    scaling = evaluation.ddp_scaling_errors(options.measurements, options.traces, shipped)
    summary.write_table(ROOT / "benchmarks/results/speed.csv", predictions, shipped["range"], scaling)
    summary.write_plot(ROOT / "docs/speed-accuracy.png", predictions)


if __name__ == "__main__":
    main()
