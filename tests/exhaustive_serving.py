"""The cheapest deployments by trying everything: no bound, no bisection, and its own arithmetic for the machines."""

import math
from dataclasses import replace

from dryfit._commands.serve.question import Card, Limits, Question
from dryfit._commands.serve.search import USER_COUNTS
from dryfit._commands.serve.servers import Servers, is_queued
from dryfit._commands.serve.splits import Splitting
from dryfit._hardware.gpus import find_gpu
from dryfit._hardware.prices import Offer
from dryfit._serving.engines import engine_of
from dryfit._serving.scheduling.load import Lengths, Load


def question_of(model, prices, lengths, *, ttft=None, tpot=None, engine="vllm", **load):
    """`prices` maps each card to the dollars an hour of its machines, by their GPUs."""
    cards = {
        name: Card(find_gpu(name), [offer(name, gpus, usd) for gpus, usd in by_size.items()])
        for name, by_size in prices.items()
    }
    requests = Load((Lengths(*lengths),), **load)
    return Question(model, requests, Limits(ttft, tpot), cards, Splitting(None, {}), engine_of(engine))


def offer(gpu, gpus, usd, **terms):
    return Offer(provider="cloud", instance=f"{gpus}x", gpu=gpu, gpus=gpus, usd_per_hour=usd, source="test", **terms)


def least_cost_by_card(question, most_replicas):
    servers, least = Servers(question), {}
    for set_up in question.set_ups():
        card, offers = set_up.gpu.id, question.cards[set_up.gpu.id].offers
        machines = [(offer.gpus // set_up.gpus, offer.usd_per_hour) for offer in offers if offer.gpus >= set_up.gpus]
        if not servers.start(set_up):
            continue
        if question.has_load:
            for replicas in range(1, min(most_replicas, question.most_replicas) + 1):
                usd = min(math.ceil(replicas / room) * usd for room, usd in machines)
                share = question.load.on_one_of(replicas)
                if usd < least.get(card, math.inf) and any(_allowed(question, servers, set_up, share)):
                    least[card] = usd
        else:
            counts = [count for count in USER_COUNTS if count <= servers.start(set_up).most_running]
            loads = [replace(question.load, concurrency=users) for users in counts if question.limits.has_latency]
            for load in (question.load, *loads):
                for outcome in _allowed(question, servers, set_up, load):
                    cost = min(usd / room for room, usd in machines) / outcome.output_tokens_per_second
                    least[card] = min(cost, least.get(card, math.inf))
    return least


def _allowed(question, servers, set_up, load):
    for number, server in enumerate(servers.tunings(set_up, load)):
        prediction = server.under(load)
        is_gamed = number and question.has_load and is_queued(prediction)
        if question.limits.are_met_by(prediction) and not is_gamed:
            yield prediction.outcome
