"""Predicts each run as the product does, with constants from a fit that did not see it."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dryfit._estimate.speed import speed_of
from dryfit._estimate.timing.uncertainty import regime_of
from dryfit._hardware.gpus import find_gpu
from dryfit._transform.program import program_of
from speed_fit.dataset import Sample
from speed_fit.folds import Fold
from speed_fit.runs import Run, lambda_runs
from speed_fit.traces import traced

COVERAGE = 0.8
MANY_RUNS = 200


class Prediction(NamedTuple):
    """A run's predicted time, from a fit that left the run out."""

    run: Run
    left_out: str  # the fold's kind
    seconds: float
    base_width: float  # the range's width before the fitted part is added
    is_card_measured: bool

    @property
    def error(self) -> float:
        return self.seconds / self.run.seconds - 1

    def width(self, ranges: dict) -> float:
        return math.hypot(self.base_width, ranges["measured_card" if self.is_card_measured else "other_card"])

    def is_inside(self, ranges: dict) -> bool:
        return abs(math.log1p(self.error)) <= self.width(ranges)


def unfitted_ranges(samples: list[Sample]) -> dict:
    """Return the range's constants with zero widths, and the GPUs that were measured in each regime."""
    measured = defaultdict(set)
    for sample in samples:
        if sample.run and sample.table != "lambda":
            measured[sample.regime].add(sample.gpu)
    cards = {regime: sorted(measured[regime]) for regime in sorted(measured)}
    return {"measured": cards, "measured_card": 0.0, "other_card": 0.0}


def predict(runs: list[Run], folder: Path, fits: list[tuple[Fold, dict]]) -> list[Prediction]:
    """Predict each run with the constants of every fold that left it out."""
    predictions = []
    for run, trace in traced(runs, folder):
        program, gpu = program_of(trace, fusing=True), find_gpu(run.options["gpu"])
        for fold, constants in fits:
            # timm's training was measured on one card, so without that card nothing is known of backward convolutions.
            if fold.leaves_out(run.group, gpu.id) and (fold.kind, run.table) != ("card", "timm_train"):
                speed = speed_of(program, gpu, constants)
                base_width = math.log(speed.step_seconds_high / speed.step_seconds)
                is_measured = gpu.id in constants["range"]["measured"].get(regime_of(program), ())
                predictions.append(Prediction(run, fold.kind, speed.step_seconds, base_width, is_measured))
    return predictions


def fitted_widths(predictions: list[Prediction]) -> dict[str, float]:
    """Return the least widths that hold 80% of left-out runs.

    A new card's errors lean one way, so its width must also hold 80% on each left-out card that has many runs.
    """
    measured, others = ([p for p in predictions if p.is_card_measured == flag] for flag in (True, False))
    by_card = defaultdict(list)
    for p in others:
        by_card[p.run.options["gpu"]].append(p)
    groups = [others, *(chosen for chosen in by_card.values() if len(chosen) >= MANY_RUNS)]
    return {"measured_card": _least_width(measured), "other_card": max(map(_least_width, groups))}


def _least_width(predictions: list[Prediction]) -> float:
    """A table's weight is the square root of its size."""
    sizes = Counter(p.run.table for p in predictions)
    needed = [math.sqrt(max(math.log1p(p.error) ** 2 - p.base_width**2, 0)) for p in predictions]
    weights = [sizes[p.run.table] ** -0.5 for p in predictions]
    return round(float(np.quantile(needed, COVERAGE, weights=weights, method="inverted_cdf")), 3)


def ddp_scaling_errors(measurements: Path, folder: Path, constants: dict) -> dict[str, list[float]]:
    """Return the errors in DDP's slowdown relative to one GPU, by kind of link, on Lambda's runs.

    Its runs on several GPUs are never fitted.
    """
    errors = defaultdict(list)
    runs = [run for run in lambda_runs(measurements, several_gpus=True) if run.model == "torchvision:resnet50"]

    def setup_key(run: Run) -> tuple:
        return run.group, run.options["gpu"], run.options["batch"], run.row["torch"], run.row["cpu"]

    singles = {setup_key(run): run for run in runs if run.row["num_gpus"] == "1"}
    for run, trace in traced([run for run in runs if run.row["num_gpus"] != "1" and setup_key(run) in singles], folder):
        gpu = find_gpu(run.options["gpu"])
        one, several = (
            speed_of(program_of(replace(trace, workload=trace.workload.replace(gpus=count))), gpu, constants)
            for count in (1, int(run.row["num_gpus"]))
        )
        measured = run.seconds / singles[setup_key(run)].seconds
        errors["NVLink" if gpu.link_gbs else "PCIe"].append(several.step_seconds / one.step_seconds / measured - 1)
    return errors
