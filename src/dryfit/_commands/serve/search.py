"""Finds each card's cheapest deployment, in order.

Each set-up narrows its own answer a simulation at a time, and between two it yields the least that it may still cost.
Only the set-up with the lowest such bound is advanced, so those that cannot win are never simulated.
"""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterator
from dataclasses import replace

from dryfit._commands.serve.bounds import Bounds
from dryfit._commands.serve.question import Candidate, Question
from dryfit._commands.serve.rentals import Rentals
from dryfit._commands.serve.servers import Servers
from dryfit._serving.predict import Prediction, Server
from dryfit._serving.replica import Replica

Narrowing = Generator[float, None, Candidate | None]
# The numbers of users that a search without a load tries: every one to 16, and then eight to each doubling.
USER_COUNTS = (*range(1, 16), *(count << power for power in range(1, 10) for count in range(8, 16)))
# Those of replicas: every one to 32, and then sixteen to each doubling, which is far finer than the error.
_REPLICA_COUNTS = (*range(1, 32), *(count << power for power in range(1, 10) for count in range(16, 32)))
_WORTH_TUNING = 1.05  # a full engine keeps its own settings, unless others give so much more


def cheapest_by_card(question: Question, servers: Servers, most_cost: float = math.inf) -> Iterator[Candidate]:
    """Yield the cheapest deployment of each card that has one for `most_cost` or less, the cheapest first."""
    narrow = _fewest_replicas if question.has_load else _fullest_replica
    set_ups = list(question.set_ups())
    narrowings = [narrow(question, servers, set_up) for set_up in set_ups]
    found: dict[int, Candidate] = {}
    answered: set[str] = set()
    # At one cost, an open set-up sorts before the finished ones, so that all of them are compared.
    queue: list[tuple[float, tuple[float, ...], int]] = [(0.0, (), index) for index in range(len(set_ups))]
    while queue and queue[0][0] <= most_cost:
        *_, index = heapq.heappop(queue)
        if (card := set_ups[index].gpu.id) in answered:
            continue
        if index in found:
            answered.add(card)
            yield found[index]
            continue
        try:
            heapq.heappush(queue, (next(narrowings[index]), (), index))
        except StopIteration as finished:
            if candidate := finished.value:
                found[index] = candidate
                is_tuned = candidate.prediction.server is not servers.start(set_ups[index])
                heapq.heappush(queue, (question.cost(candidate), _preference(question, candidate, is_tuned), index))


def _preference(question: Question, candidate: Candidate, is_tuned: bool) -> tuple[float, ...]:
    """Order deployments of one cost: the safe ones, the simple ones, and then by how little of the limits they use."""
    prediction, limits = candidate.prediction, question.limits
    is_close = not limits._replace(with_margin=True).are_met_by(prediction)
    return is_close, candidate.replica.pipeline, is_tuned, limits.usage(prediction), prediction.outcome.latency_seconds


def rentals_of(question: Question, set_up: Replica) -> Rentals:
    return Rentals(question.cards[set_up.gpu.id].offers, set_up.gpus)


def _fewest_replicas(question: Question, servers: Servers, set_up: Replica) -> Narrowing:
    """Step up from the bound in growing strides, and then bisect. Machines that are paid for are filled."""
    rentals, limits, most = rentals_of(question, set_up), question.limits, question.most_replicas
    yield rentals.cheapest(1).cost
    bounds = servers.bounds_of_set_up(set_up)
    if bounds is None or bounds.rule_out(limits):
        return None
    counts = [*_REPLICA_COUNTS[: bisect_left(_REPLICA_COUNTS, most)], most]
    low, high = bisect_left(counts, min(bounds.replicas_for(limits, question.load), most)), len(counts) - 1
    found, stride, lone_user = None, 0, replace(question.load, concurrency=1, rate=None, requests=None)
    while low <= high:
        yield (least_cost := rentals.cheapest(counts[low]).cost)
        if found and found.rental.cost <= least_cost:
            break
        tried = (low + high) // 2 if found else min(low + stride, high)
        rental = rentals.cheapest(counts[tried])
        replicas = min(rental.room, most)
        if prediction := servers.within(limits, set_up, question.load.on_one_of(replicas)):
            found, high = Candidate(prediction, replicas, rental), tried - 1
        elif not (found or servers.within(limits, set_up, lone_user)):
            return None
        else:
            low, stride = bisect_right(counts, replicas), max(2 * stride, min(low // 4, 2))
    return found


def _fullest_replica(question: Question, servers: Servers, set_up: Replica) -> Narrowing:
    """Find the tuning that gives the most tokens within the limits. The engine's own has a head start."""
    limits, rental = question.limits, rentals_of(question, set_up).best_value()
    bounds = servers.bounds_of_set_up(set_up)
    if bounds is None or bounds.rule_out(limits):
        return None
    yield rental.cost / rental.room / bounds.tokens_per_second(limits)
    tunings = list(servers.tunings(set_up, question.load))
    weights = {server: _WORTH_TUNING if server is tunings[0] else 1 for server in tunings}
    most = {server: weight * servers.bounds(server).tokens_per_second(limits) for server, weight in weights.items()}
    best, to_beat = None, 0.0
    for server in sorted(tunings, key=lambda server: -most[server]):
        if most[server] <= to_beat:
            break
        yield rental.cost / rental.room / most[server]
        fullest = _fullest(question, server, servers.bounds(server))
        if fullest and (score := weights[server] * fullest.outcome.output_tokens_per_second) > to_beat:
            best, to_beat = fullest, score
    return Candidate(best, rental.room, rental) if best else None


def _fullest(question: Question, server: Server, bounds: Bounds) -> Prediction | None:
    """Keep the engine full if the limits allow, or else step down to the most users with which it meets them."""
    limits, load = question.limits, question.load
    if bounds.rule_out(limits):
        return None
    if bounds.may_run_full(limits) and limits.are_met_by(full := server.under(load)):
        return full
    counts = [count for count in USER_COUNTS if count <= max(min(server.most_running, bounds.users(limits)), 1)]
    found, low, high, stride = None, 0, len(counts) - 1, 0
    while low <= high:
        tried = (low + high + 1) // 2 if found else max(high - stride, low)
        if limits.are_met_by(prediction := server.under(replace(load, concurrency=counts[tried]))):
            found, low = prediction, tried + 1
        else:
            high, stride = tried - 1, 2 * stride + 1
    return found
