"""The cheapest deployments by trying everything: no bound, no bisection, and its own arithmetic for the machines."""

import math
from dataclasses import replace

from dryfit._commands.serve.question import Card, Limits, Question
from dryfit._commands.serve.search import USER_COUNTS
from dryfit._commands.serve.servers import Servers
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
    limits = Limits(ttft, tpot, without_queue="concurrency" in load and not ttft)
    return Question(model, requests, limits, cards, Splitting(None, {}), engine_of(engine))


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
                if usd < least.get(card, math.inf) and any(
                    question.limits.are_met_by(server.under(share)) for server in servers.tunings(set_up, share)
                ):
                    least[card] = usd
        else:
            for tokens_per_second in _throughputs(question, servers, set_up):
                cost = min(usd / room for room, usd in machines) / tokens_per_second
                least[card] = min(cost, least.get(card, math.inf))
    return least


def _throughputs(question, servers, set_up):
    for server in servers.tunings(set_up, question.load):
        for users in (None, *(count for count in USER_COUNTS if count <= server.most_running)):
            if question.limits.are_met_by(prediction := server.under(replace(question.load, concurrency=users))):
                yield prediction.outcome.output_tokens_per_second
