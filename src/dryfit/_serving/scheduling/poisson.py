"""Loads in which requests arrive at random, whether or not the earlier ones are answered."""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache
from itertools import chain, islice
from statistics import fmean

from dryfit._serving.capacity.cache_pool import CachePool
from dryfit._serving.scheduling.closed import EXACT_REQUESTS, counted_run, full_run, open_ended_run
from dryfit._serving.scheduling.draws import lengths_of, poisson_seconds
from dryfit._serving.scheduling.figures import Cohort, delayed, mean_latency_seconds, outcome_of, ttfts_of
from dryfit._serving.scheduling.load import Load
from dryfit._serving.scheduling.outcome import Outcome
from dryfit._serving.scheduling.policy import Policy
from dryfit._serving.scheduling.server import Server
from dryfit._serving.step import StepTimes

_SURELY_SUSTAINED = 0.5  # of the rough rate; above it, a full engine is simulated to find the greatest rate
_MEASURED_REQUESTS = 256
_MOST_MEASURED_REQUESTS = 2048
_MOST_OVERLOADED_REQUESTS = 4 * EXACT_REQUESTS  # that are simulated


def poisson_run(server: Server, rate: float) -> Outcome:
    load = server.load
    users, requests = load.concurrency, load.requests
    most_running = min(server.most_running(when_grown=True), users or math.inf)
    busy_share = rate / server.rough_rate(int(most_running))
    if busy_share > _SURELY_SUSTAINED or users:
        full = _full(server)
        busy_share = rate / full.requests_per_second
        if busy_share >= 1:
            return _overloaded(server, rate, full)
    in_flight = 1
    while in_flight < most_running and server.rough_rate(in_flight) < rate:
        in_flight = min(2 * in_flight, int(most_running))
    # A queue's memory grows with the square of 1 / (1 - its busy share), and a run must outlast it.
    measured = max(int(min(10 / (1 - busy_share) ** 2, _MOST_MEASURED_REQUESTS)), _MEASURED_REQUESTS, 2 * in_flight)
    warm_up = 2 * in_flight + measured // 8
    if requests and requests <= max(EXACT_REQUESTS, warm_up + measured):
        return counted_arrivals(server, rate, requests)
    warm = list(islice(poisson_seconds(rate, warm_up, load.seed + 1), warm_up))
    seconds = chain(warm, (warm[-1] + later for later in poisson_seconds(rate, measured, load.seed)))
    lengths = chain(islice(lengths_of(load, warm_up), warm_up), lengths_of(load, measured))
    gate = users if users and users < warm_up + measured else None  # more users than requests hold none back
    steady = server.run(zip(seconds, lengths, strict=False), gate, warm_up + measured)[warm_up:]
    achieved = requests / (requests / rate + mean_latency_seconds(steady)) if requests else rate
    return outcome_of([Cohort(ttfts_of(steady), steady, len(steady))], achieved, load.mean_answer_tokens)


def _full(server: Server) -> Outcome:
    """A search tries many rates on one replica, and its greatest is the same for all."""
    if server.record is not None or not isinstance(server.times, Hashable):
        return full_run(server, server.load.concurrency)
    return _remembered_full(replace(server.load, rate=None, requests=None), server.policy, server.pool, server.times)


@lru_cache(maxsize=64)
def _remembered_full(load: Load, policy: Policy, pool: CachePool, times: StepTimes) -> Outcome:
    return full_run(Server(load, policy, pool, times), load.concurrency)


def counted_arrivals(server: Server, rate: float, requests: int) -> Outcome:
    """Return the figures of so many arrivals at an idle server, whether or not it could sustain their rate."""
    load = server.load
    due = zip(poisson_seconds(rate, requests, load.seed), lengths_of(load, requests), strict=False)
    everyone = server.run(islice(due, requests), load.concurrency and min(load.concurrency, requests), requests)
    achieved = requests / max(request.finished_seconds for request in everyone)
    answer_tokens = fmean([request.answer_tokens for request in everyone])
    return outcome_of([Cohort(ttfts_of(everyone), everyone, requests)], achieved, answer_tokens)


def _overloaded(server: Server, rate: float, full: Outcome) -> Outcome:
    """The queue grows for as long as requests come, so there are latencies only if they stop, or wait unsent."""
    users, requests = server.load.concurrency, server.load.requests
    if requests and requests <= _MOST_OVERLOADED_REQUESTS:
        outcome = counted_arrivals(server, rate, requests)
    elif users:
        outcome = counted_run(server, users, requests) if requests else open_ended_run(server, users)
    elif requests:  # each further request waits longer than the one before by as much as it came too early
        further_seconds = (requests - _MOST_OVERLOADED_REQUESTS) * (1 / full.requests_per_second - 1 / rate)
        opening = counted_arrivals(server, rate, _MOST_OVERLOADED_REQUESTS)
        outcome = delayed(opening, further_seconds / 2, 0.99 * further_seconds)
    else:
        endless = ("ttft_seconds", "ttft_seconds_p99", "latency_seconds", "mean_in_flight")
        outcome = full._replace(**dict.fromkeys(endless, math.inf))  # type: ignore[arg-type]
    return outcome._replace(is_sustained=False, greatest_rate=full.requests_per_second)
