"""Sums requests up as `vllm bench serve` does. A simulated request may stand for many."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from dryfit._serving.scheduling.outcome import Outcome
from dryfit._serving.scheduling.request import Request


class Cohort(NamedTuple):
    """Simulated requests that stand for so many real ones."""

    first_tokens: Sequence[float]  # seconds from sending to the first token
    answers: Sequence[Request]  # for what follows the first token
    requests: float


def ttfts_of(requests: Sequence[Request], added_seconds: float = 0.0) -> list[float]:
    return [request.first_token_seconds - request.sent_seconds + added_seconds for request in requests]


def mean_latency_seconds(requests: Sequence[Request]) -> float:
    return fmean([request.finished_seconds - request.sent_seconds for request in requests])


def outcome_of(cohorts: Sequence[Cohort], requests_per_second: float, answer_tokens: float) -> Outcome:
    cohorts = [cohort for cohort in cohorts if cohort.requests > 0]
    total = sum(cohort.requests for cohort in cohorts)
    ttft, ttft_p99 = _mean_and_p99([(cohort.first_tokens, cohort.requests) for cohort in cohorts])
    tpots, decoding_seconds, running_seconds, preemptions = [], 0.0, 0.0, 0.0
    for _, answers, count in cohorts:
        spans = [request.finished_seconds - request.first_token_seconds for request in answers]
        # An answer of one token has no time between tokens, and is left out.
        gaps = [span / (r.answer_tokens - 1) for span, r in zip(spans, answers, strict=True) if r.answer_tokens > 1]
        tpots.append((gaps, count * len(gaps) / len(answers)))
        share = count / total / len(answers)
        decoding_seconds += share * sum(spans)
        running_seconds += share * sum([request.running_seconds for request in answers])
        preemptions += share * sum([request.preemptions for request in answers])
    tpot, tpot_p99 = _mean_and_p99(tpots)
    return Outcome(
        ttft_seconds=ttft,
        ttft_seconds_p99=ttft_p99,
        tpot_seconds=tpot,
        tpot_seconds_p99=tpot_p99,
        latency_seconds=ttft + decoding_seconds,
        output_tokens_per_second=requests_per_second * answer_tokens,
        requests_per_second=requests_per_second,
        is_sustained=True,
        mean_running=requests_per_second * running_seconds,
        mean_in_flight=requests_per_second * (ttft + decoding_seconds),
        preemptions=preemptions,
    )


def delayed(outcome: Outcome, mean_seconds: float, p99_seconds: float = 0.0) -> Outcome:
    """Return the outcome with a longer wait in the queue."""
    ttft_seconds = outcome.ttft_seconds + mean_seconds
    return outcome._replace(
        ttft_seconds=ttft_seconds,
        ttft_seconds_p99=max(outcome.ttft_seconds_p99 + p99_seconds, ttft_seconds),
        latency_seconds=outcome.latency_seconds + mean_seconds,
        mean_in_flight=outcome.mean_in_flight + outcome.requests_per_second * mean_seconds,
    )


def _mean_and_p99(parts: Sequence[tuple[Sequence[float], float]]) -> tuple[float, float]:
    """With a weight of 1 for each value, the percentile is numpy's, which the benchmark reports."""
    parts = [(values, count) for values, count in parts if values]
    if not parts:
        return 0.0, 0.0
    values = np.concatenate([values for values, _ in parts])
    weights = np.repeat([count / len(some) for some, count in parts], [len(some) for some, _ in parts])
    order = values.argsort()
    values, weights = values[order], weights[order]
    # A value that stands for several requests fills all of their ranks.
    ends = weights.cumsum()
    ranks = np.column_stack([ends - weights, ends - np.minimum(weights, 1)]).ravel()
    mean, p99 = float(values @ weights / ends[-1]), float(np.interp(0.99 * ranks[-1], ranks, values.repeat(2)))
    return mean, mean if math.isclose(mean, p99) else p99  # rounding must not put it below the mean of equal values
