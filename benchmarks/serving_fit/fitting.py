"""Fits the constants by robust least squares on the figures' logarithms, with a prior and bounds for each."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from scipy.optimize import least_squares

from dryfit._serving.timing.constants import Constants, stored_fit
from serving_fit.predictions import elasticities, predict
from serving_fit.runs import Run

# The usual error of each figure. One that is much larger counts for less and less.
_USUAL_ERRORS = {"tpot": 0.12, "throughput": 0.12, "ttft": 0.3}
# Runs of one source share their faults, so they count as fewer than they are.
_INDEPENDENT_SHARE = 0.4
# Whoever is promised too much speed rents too few GPUs, so such errors count for more.
_OPTIMISM_COSTS = {"tpot": 1.5, "throughput": 1.5, "ttft": 1.0}
_PRIOR_DEVIATIONS = 5  # between a constant's bounds
_MISQUEUED_FACTOR = 5
_ROUNDS = 4


def _stated(key: str) -> np.ndarray:
    return np.array([entry[key] for entry in stored_fit()["constants"].values()])


def priors() -> Constants:
    return dict(zip(stored_fit()["constants"], _stated("prior").tolist(), strict=True))


def _weight(run: Run, figure: str) -> float:
    """Where a run gives both, its throughput mostly repeats its time for each token."""
    is_repeated = figure != "ttft" and {"tpot", "throughput"} <= run.measured.keys()
    return run.weight * _INDEPENDENT_SHARE / (1 + is_repeated)


def _is_misqueued(run: Run, figures: Mapping[str, float]) -> bool:
    """Return whether requests wait far longer than they did. The run then had a larger cache than it states."""
    return "ttft" in figures and figures["ttft"] > _MISQUEUED_FACTOR * run.measured["ttft"]


class Linearized:
    """The runs' errors near some constants. Times are sums of terms, so a figure is taken as linear in each one."""

    def __init__(self, runs: Sequence[Run], constants: Constants) -> None:
        predictions = {run: predict(run, constants) for run in runs}
        slopes = elasticities(predictions, constants)
        self.constants = constants
        self.figures = [(run, name) for run, name in slopes if math.isfinite(predictions[run].figures[name])]
        self._misqueued = {run for run in runs if _is_misqueued(run, predictions[run].figures)}
        signs = np.array([-1 if name == "throughput" else 1 for _, name in self.figures])  # makes each one a time
        ratios = [predictions[run].figures[name] / run.measured[name] for run, name in self.figures]
        self.errors = np.log(ratios) * signs
        self.slopes = np.array([slopes[figure] for figure in self.figures]) * signs[:, None]

    def solve(self, keeps: Callable[[Run], bool] = lambda run: True) -> Constants:
        start, prior = np.log(list(self.constants.values())), np.log(_stated("prior"))
        low, high = np.log(_stated("low")), np.log(_stated("high"))
        kept = np.array([keeps(run) and run not in self._misqueued for run, _ in self.figures])
        usual = np.array([_USUAL_ERRORS[name] for _, name in self.figures])[kept]
        optimism = np.array([_OPTIMISM_COSTS[name] for _, name in self.figures])[kept]
        weights = np.array([_weight(run, name) for run, name in self.figures])[kept]
        errors, slopes = self.errors[kept], self.slopes[kept]

        def residuals(logs: np.ndarray) -> np.ndarray:
            scaled = (errors + np.log(np.maximum(1 + slopes @ np.expm1(logs - start), 0.1))) / usual
            scaled = np.where(scaled < 0, scaled * optimism, scaled)
            student = np.sign(scaled) * np.sqrt(4 * weights * np.log1p(scaled**2 / 3))  # with 3 degrees of freedom
            return np.concatenate([student, (logs - prior) * _PRIOR_DEVIATIONS / (high - low)])

        logs = least_squares(residuals, np.clip(start, low, high), bounds=(low, high), ftol=1e-5).x
        return {name: float(f"{value:.3g}") for name, value in zip(self.constants, np.exp(logs), strict=True)}


def converged(runs: Sequence[Run]) -> Linearized:
    """Return the runs' errors near the best constants. Schedules move with times, so each round simulates anew."""
    problem = Linearized(runs, priors())
    for _ in range(_ROUNDS - 1):
        problem = Linearized(runs, problem.solve())
    return problem
