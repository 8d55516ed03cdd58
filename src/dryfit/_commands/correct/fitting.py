"""Fits one card's correction to the runs that were measured on it."""

from collections.abc import Sequence
from importlib.metadata import version

import numpy as np

from dryfit._commands.correct.evidence import Evidence
from dryfit._hardware.gpus import Gpu
from dryfit._results.corrections import (
    MAX_FACTOR,
    MAX_WITHHELD_SHARE,
    CorrectedCard,
    CorrectingRun,
    Correction,
    TimeFactors,
    time_part,
)

# The unknowns are the logarithms of the factors. The last is the card's own, which the kernels' factors scatter around.
_PARTS = (*TimeFactors.model_fields, "card")
# Standard deviations of logarithms, all judgements: a card's error, a kind's beside it, the host's, and one run's own.
_CARD_WIDTH, _KIND_WIDTH, _HOST_WIDTH, _RUN_WIDTH = 0.15, 0.1, 0.35, 0.05
_ROUNDS = 20
# While a GPU waits for the host, the kernels between the waits cost no time either. They are taken to be as long.
_HOST_BOUND_PER_WAIT = 2
_LEAST_SHARE_OF_CARD = 0.25  # a small run's error is mostly of a fixed size, and would not grow to fill the card
_MARGIN_AFTER_RUNNING_OUT = 0.03


def corrected_card(gpu: Gpu, runs: Sequence[Evidence]) -> CorrectedCard:
    timed = [(run, run.seconds) for run in runs if run.seconds]
    shares = np.array([_shares(run, gpu) for run, _ in timed]).reshape(len(timed), len(_PARTS))
    logarithms = _likeliest(shares, np.log([pair.measured / pair.predicted for _, pair in timed]))
    factors = np.exp(logarithms).clip(1 / MAX_FACTOR, MAX_FACTOR)
    return CorrectedCard(
        card=gpu.model_dump(mode="json", exclude_defaults=True),
        calibration=gpu.calibration,
        correction=Correction(
            runs=len(runs),
            time_factors=TimeFactors(**dict(zip(TimeFactors.model_fields, factors.tolist(), strict=False))),
            withheld_share=min(withheld_share(gpu, runs), MAX_WITHHELD_SHARE),
            dryfit_version=version("dryfit"),
        ),
        timed_runs=[
            CorrectingRun(
                name=run.name,
                measured_seconds=pair.measured,
                predicted_seconds=pair.predicted,
                corrected_seconds=pair.predicted * ratio,
            )
            for (run, pair), ratio in zip(timed, _ratios(shares, factors).tolist(), strict=True)
        ],
    )


def _shares(run: Evidence, gpu: Gpu) -> np.ndarray:
    """Return the share of a run's predicted time that each factor scales."""
    shares, total = np.zeros(len(_PARTS)), sum(run.seconds_by_kind.values())
    if not total:
        shares[_PARTS.index("card")] = 1
        return shares
    for kind, seconds in run.seconds_by_kind.items():
        if part := time_part(kind, run.compute_dtype):
            shares[_PARTS.index(part)] += seconds / total
    host = _PARTS.index("host")
    if gpu.device != "cpu" and (waiting := shares[host]) < 1:  # a CPU is its own host, so nothing overlaps
        host_bound = min(_HOST_BOUND_PER_WAIT * waiting, 1)
        shares *= (1 - host_bound) / (1 - waiting)
        shares[host] = host_bound
    return shares


def _ratios(shares: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Return each run's corrected time over its predicted time."""
    ratios: np.ndarray = 1 + shares @ (factors - 1)
    return ratios


def _likeliest(shares: np.ndarray, log_ratios: np.ndarray) -> np.ndarray:
    """Return the logarithms of the likeliest factors, by Gauss-Newton steps under a Gaussian prior.

    With the prior, a part that no run spent time in follows the card as a whole, and one run cannot move it far.
    """
    is_kernel = np.array([part != "host" for part in _PARTS])
    own_widths = [{"host": _HOST_WIDTH, "card": 0}.get(part, _KIND_WIDTH) for part in _PARTS]
    prior = _CARD_WIDTH**2 * np.outer(is_kernel, is_kernel) + np.diag(np.square(own_widths))
    logarithms, limit = np.zeros(len(_PARTS)), np.log(MAX_FACTOR)
    for _ in range(_ROUNDS):
        factors = np.exp(logarithms)
        ratios = _ratios(shares, factors)
        slopes = shares * factors / ratios[:, None]
        targets = log_ratios - np.log(ratios) + slopes @ logarithms
        covariance = slopes @ prior @ slopes.T + _RUN_WIDTH**2 * np.eye(len(shares))
        logarithms = (prior @ slopes.T @ np.linalg.solve(covariance, targets)).clip(-limit, limit)
    return logarithms


def withheld_share(gpu: Gpu, runs: Sequence[Evidence]) -> float:
    """Return the share of the card's memory to withhold, so that the worst underestimate would be no false "fits"."""
    floor_bytes = _LEAST_SHARE_OF_CARD * gpu.usable_bytes
    peaks = [run.peak_bytes for run in runs if run.peak_bytes]
    capacities = [run.capacity_bytes for run in runs if run.capacity_bytes]
    by_peak = max([0.0, *((peak.measured - peak.predicted) / max(peak.measured, floor_bytes) for peak in peaks)])
    by_capacity = max([0.0, *(1 - capacity.measured / capacity.predicted for capacity in capacities)])
    by_running_out = [
        1 - (1 - _MARGIN_AFTER_RUNNING_OUT) * run.exhausting_bytes / gpu.usable_bytes
        for run in runs
        if run.exhausting_bytes
    ]
    return max([1 - (1 - by_peak) * (1 - by_capacity), *by_running_out])
