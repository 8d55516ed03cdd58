"""Predicts runs with given constants, and finds how each figure moves with each constant.

A simulation is slow and a step is cheap. So a run is simulated once, a few of its steps stand for the rest, and only
those are priced again.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from dryfit._serving.predict import Server
from dryfit._serving.scheduling.outcome import Steps
from dryfit._serving.scheduling.simulate import simulate
from dryfit._serving.step import StepTimes
from dryfit._serving.timing.constants import Constants
from dryfit._serving.timing.step_times import step_times
from serving_fit.runs import Run

_NUDGE = 0.03
_MOST_STANDING_STEPS = 6


class Predicted(NamedTuple):
    figures: dict[str, float]
    steps: list[Steps]  # that stand for the rest
    shares: dict[str, np.ndarray]  # of each figure's logarithm, that moves with each of those steps and with admission


@cache
def server_of(run: Run) -> Server:
    return Server(run.model, run.replica, run.load)


def _standing_steps(record: Sequence[Steps]) -> tuple[list[Steps], np.ndarray]:
    """Return a typical step of each kind, and the kind's time in all: plain, for each decode, and for each prompt."""
    kinds = defaultdict(list)
    for steps in record:
        tokens = steps.decodes + sum(chunk.tokens for chunk in steps.chunks)
        kinds[bool(steps.chunks), tokens.bit_length()].append(steps)
    totals = {
        kind: np.sum([np.array([1, s.decodes, len(s.chunks)]) * s.repeats * s.seconds for s in alike], axis=0)
        for kind, alike in kinds.items()
    }
    overall = sum(totals.values()) + 1e-12
    kept = sorted(totals, key=lambda kind: -max(totals[kind] / overall))[:_MOST_STANDING_STEPS]
    typical = []
    for kind in kept:
        alike = sorted(kinds[kind], key=lambda steps: steps.seconds)
        elapsed = np.cumsum([steps.repeats * steps.seconds for steps in alike])
        typical.append(alike[np.searchsorted(elapsed, elapsed[-1] / 2)])
    return typical, np.array([totals[kind] for kind in kept]).T


def predict(run: Run, constants: Constants) -> Predicted:
    (prompt, answer), load = run.load.lengths[0], run.load
    if run.is_gap:  # long answers stay longer, so the mean request in a step has done more than half of the mean one
        step = Steps(1, load.concurrency, prompt + 0.75 * answer, (), 0, 0)
        seconds = step_times(run.model, run.replica, constants).step_seconds(step.decodes, step.mean_context_tokens)
        return Predicted({"tpot": seconds}, [step], {"tpot": np.array([1.0, 0])})
    server, record = server_of(run), []
    times = step_times(run.model, server.running, constants)
    outcome = simulate(load, server.running, server.capacity.pool, times, record)
    figures = {
        "tpot": outcome.tpot_seconds,
        "ttft": outcome.ttft_seconds,
        "throughput": outcome.output_tokens_per_second,
    }
    steps, seconds = _standing_steps(record)
    overall, decoding, prefilling = seconds / (seconds.sum(axis=1, keepdims=True) + 1e-12)
    admission = times.admission_seconds(prompt) / outcome.ttft_seconds
    is_queued = outcome.mean_in_flight > 1.25 * outcome.mean_running
    shares = {
        "tpot": np.append(decoding, 0),
        "ttft": np.append((overall if is_queued else prefilling) * (1 - admission), admission),
        "throughput": np.append(-overall * (not load.rate or not outcome.is_sustained), 0),
    }
    return Predicted({name: figures[name] for name in run.measured}, steps, shares)


def _log_seconds(run: Run, steps: Sequence[Steps], times: StepTimes) -> list[float]:
    seconds = [times.step_seconds(step.decodes, step.mean_context_tokens, step.chunks) for step in steps]
    return [*map(math.log, seconds), math.log(times.admission_seconds(run.load.longest_prompt_tokens))]


class _Watched(dict):
    """Constants that note which of them are read."""

    def __init__(self, constants: Constants) -> None:
        super().__init__(constants)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> float:
        self.read.add(name)
        return super().__getitem__(name)


def elasticities(predictions: dict[Run, Predicted], constants: Constants) -> dict[tuple[Run, str], np.ndarray]:
    """Return, for each run and figure, its relative change for a relative change in each constant."""
    by_replica = defaultdict(list)
    for run in predictions:
        by_replica[run.row["config"], run.replica if run.is_gap else server_of(run).running].append(run)
    found = {}
    for (_, replica), runs in by_replica.items():
        model, watched = runs[0].model, _Watched(constants)
        plain = step_times(model, replica, watched)
        nudged = [
            step_times(model, replica, {**constants, name: value * math.exp(_NUDGE)}) if name in watched.read else plain
            for name, value in constants.items()
        ]
        for run in runs:
            logs = np.array([_log_seconds(run, predictions[run].steps, times) for times in (plain, *nudged)])
            for figure in run.measured:
                found[run, figure] = (logs[1:] - logs[0]) @ predictions[run].shares[figure] / _NUDGE
    return found
