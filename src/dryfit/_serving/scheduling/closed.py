"""Loads in which each user waits for an answer, and then asks again.

The work is bounded in two ways. Users beyond those who keep the engine's queue from running dry change no step, and
only wait, for as long as Little's law says. And once the rounds of requests repeat, one stands for the rest.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, islice, repeat
from statistics import fmean

from dryfit._serving.scheduling.draws import lengths_of
from dryfit._serving.scheduling.figures import Cohort, delayed, mean_latency_seconds, outcome_of, ttfts_of
from dryfit._serving.scheduling.load import Lengths
from dryfit._serving.scheduling.outcome import Outcome
from dryfit._serving.scheduling.request import Request
from dryfit._serving.scheduling.server import Server

REQUESTS_PER_USER = 10
EXACT_REQUESTS = 1000  # up to so many are all simulated, however few the users
_DRAWN_REQUESTS = 256  # that stand for uneven lengths
# Of its length, that the shortest first answer has. Measured runs have equal answers, or draw them from 80% up.
_LEAST_SHARE = 0.9
_QUANTILES = 200


def counted_run(server: Server, users: int, requests: int) -> Outcome:
    """Return the figures of a benchmark of so many requests, with its ramp and its tail."""
    users = min(users, requests)
    simulated_users = min(users, server.queue_filling_users(counts_preempted=True))
    simulated = max(4 * simulated_users, EXACT_REQUESTS)
    if requests <= simulated + simulated_users:
        everyone = server.run(islice(_at_once(server, requests), requests), users, requests)
        rate = requests / max(request.finished_seconds for request in everyone)
        return outcome_of([Cohort(ttfts_of(everyone), everyone, requests)], rate, _mean_answer_tokens(everyone))
    simulated += (requests - simulated) % simulated_users  # the last round is then as full as the real one
    everyone = server.run(islice(_at_once(server, simulated), simulated), simulated_users, simulated)
    opening, tail = everyone[:simulated_users], everyone[-simulated_users:]
    steady = everyone[2 * simulated_users : (simulated // simulated_users - 1) * simulated_users]
    steady_rate = simulated_users / mean_latency_seconds(steady)
    wait_seconds = (users - simulated_users) / steady_rate
    in_tail = min(simulated_users, requests - users)
    cohorts = [
        Cohort(ttfts_of(opening), opening, simulated_users),
        _rest_of_burst(opening, steady, users - simulated_users, steady_rate),
        Cohort(ttfts_of(steady, wait_seconds), steady, requests - users - in_tail),
        Cohort(ttfts_of(tail, wait_seconds), tail, in_tail),
    ]
    seconds = max(request.finished_seconds for request in everyone) + (requests - simulated) / steady_rate
    return outcome_of(cohorts, requests / seconds, _mean_answer_tokens(everyone))


def open_ended_run(server: Server, users: int) -> Outcome:
    """Return the figures of users who start together and then drift apart. There is no tail."""
    simulated_users = min(users, server.queue_filling_users(counts_preempted=True))
    opening, steady = _opening_and_steady(server, simulated_users, _LEAST_SHARE if users == simulated_users else 0)
    steady_rate = simulated_users / mean_latency_seconds(steady)
    later = ttfts_of(steady, (users - simulated_users) / steady_rate)
    cohorts = [
        Cohort(ttfts_of(opening), steady, simulated_users),
        _rest_of_burst(opening, steady, users - simulated_users, steady_rate),
        Cohort(later, steady, (REQUESTS_PER_USER - 1) * users),
    ]
    outcome = outcome_of(cohorts, steady_rate, _mean_answer_tokens(steady))
    # With the opening, requests take another time than in the steady rounds, and all users are busy all the while.
    # A queue that outlasts the opening makes that time look short, since it leaves out those who still wait at the end.
    return _at_rate(delayed(outcome, max(users / steady_rate - outcome.latency_seconds, 0)), users)


def full_run(server: Server, users: int | None = None) -> Outcome:
    """Return the steady figures under a queue that never empties. The wait in that queue is not counted."""
    simulated_users = min(users or math.inf, server.queue_filling_users(counts_preempted=False))
    _, steady = _opening_and_steady(server, int(simulated_users), least_share=0)
    first_tokens = [r.first_token_seconds - r.admitted_seconds + server.admission_seconds(r) for r in steady]
    rate = simulated_users / mean_latency_seconds(steady)
    return outcome_of([Cohort(first_tokens, steady, len(steady))], rate, _mean_answer_tokens(steady))


def _opening_and_steady(server: Server, users: int, least_share: float) -> tuple[list[Request], list[Request]]:
    """Return the first request of each user, and whole rounds of later ones.

    Real answers differ in length, so users do not stay in step. Even ones are cut short once, to the same effect.
    """
    load, running = server.load, server.most_running(when_grown=True)
    is_even = len(load.lengths) == 1
    measured = users if is_even else users * math.ceil(_DRAWN_REQUESTS / users)
    warm_up = users if users <= running and is_even else 2 * users
    cut = min(users, running) if is_even else 0
    shares = [least_share + (1 - least_share) * (rank + 1) / cut for rank in range(cut)]
    # The measured rounds begin a period of their own, so that they have every slice of the lengths.
    lengths = chain(islice(lengths_of(load, users), warm_up), lengths_of(load, measured))
    everyone = server.run(zip(repeat(0.0), lengths), users, warm_up + measured, shares)
    return everyone[:users], everyone[warm_up:]


def _at_once(server: Server, period: int) -> Iterator[tuple[float, Lengths]]:
    return zip(repeat(0.0), lengths_of(server.load, period))


def _rest_of_burst(opening: Sequence[Request], steady: Sequence[Request], count: int, rate: float) -> Cohort:
    """Return the first requests of the users who were not simulated, which are served in turn at the steady rate."""
    if not count:
        return Cohort((), steady, 0)
    last_seconds = max(ttfts_of(opening))
    waits = [last_seconds + (rank + 0.5) / _QUANTILES * count / rate for rank in range(_QUANTILES)]
    return Cohort(waits, steady, count)


def _at_rate(outcome: Outcome, users: int) -> Outcome:
    """Return the outcome at the rate that Little's law gives for so many users."""
    factor = users / outcome.mean_in_flight
    return outcome._replace(
        requests_per_second=factor * outcome.requests_per_second,
        output_tokens_per_second=factor * outcome.output_tokens_per_second,
        mean_running=factor * outcome.mean_running,
        mean_in_flight=factor * outcome.mean_in_flight,
    )


def _mean_answer_tokens(requests: Sequence[Request]) -> float:
    return fmean([request.answer_tokens for request in requests])
