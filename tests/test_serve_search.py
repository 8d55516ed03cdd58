"""The search of `serve` finds what trying everything finds, and its answers obey the laws of queues."""

from dataclasses import replace

import pytest
from exhaustive_serving import least_cost_by_card, offer, question_of
from hypothesis import given, settings
from hypothesis import strategies as st
from served_models import GPT_OSS, LLAMA_8B, LLAMA_70B

import dryfit
from dryfit._commands.serve.deployments import deployment_of
from dryfit._commands.serve.launch.source import Source
from dryfit._commands.serve.rentals import Rentals
from dryfit._commands.serve.search import cheapest_by_card
from dryfit._commands.serve.servers import Servers
from dryfit._commands.serve.splits import splitting_of

PRICES = {"l4": {1: 0.4, 2: 0.7}, "h100-sxm": {1: 3.0}}
LENGTHS = (600, 40)
SERVERS = Servers(question_of(LLAMA_8B, PRICES, LENGTHS))  # which keeps its simulations between the examples


def cheapest(**asked):
    question = question_of(LLAMA_8B, PRICES, LENGTHS, **asked)
    best = next(cheapest_by_card(question, SERVERS), None)
    return best and deployment_of(question, Source(None, None), best)


@pytest.mark.parametrize(
    ("model", "prices", "asked"),
    [
        (LLAMA_8B, PRICES, {"concurrency": 24, "ttft": 0.6, "tpot": 0.1}),
        (LLAMA_8B, PRICES, {"concurrency": 12, "tpot": 0.05, "engine": "sglang"}),
        (LLAMA_70B, {"h200-sxm": {2: 8.0}}, {"concurrency": 16, "ttft": 0.3}),
        (GPT_OSS, {"h100-sxm": {1: 3.0}}, {"rate": 4, "tpot": 0.008}),
        (LLAMA_8B, {"l40s": {1: 1.0}}, {"rate": 6, "tpot": 0.04, "engine": "sglang"}),
    ],
)
def test_each_cards_cheapest_is_that_of_an_exhaustive_search(model, prices, asked):
    question = question_of(model, prices, LENGTHS, **asked)
    found = {best.replica.gpu.id: best.rental.usd_per_hour for best in cheapest_by_card(question, Servers(question))}
    assert found and found == pytest.approx(least_cost_by_card(question, most_replicas=24))
    assert list(found.values()) == sorted(found.values())


@settings(max_examples=12)
@given(st.integers(1, 40), st.sampled_from([0.4, 1, 3]), st.sampled_from([0.02, 0.08, 0.15]))
def test_more_users_or_a_tighter_limit_is_never_cheaper_and_littles_law_holds(users, ttft, tpot):
    asked = {"concurrency": users, "ttft": ttft, "tpot": tpot}
    found = cheapest(**asked)
    assert found.ttft_seconds <= ttft and found.tpot_seconds <= tpot
    answer_seconds = found.ttft_seconds + (LENGTHS[1] - 1) * found.tpot_seconds
    assert found.output_tokens_per_second / LENGTHS[1] * answer_seconds == pytest.approx(users, rel=0.05)
    for harder in ({"concurrency": 2 * users}, {"ttft": ttft / 2}, {"tpot": 0.7 * tpot}):
        dearer = cheapest(**asked | harder)
        assert dearer is None or dearer.usd_per_hour >= found.usd_per_hour


def test_without_a_load_the_engine_is_as_full_as_the_limit_allows():
    question = question_of(LLAMA_8B, {"l4": {1: 0.4}}, LENGTHS, tpot=0.09)
    best = next(cheapest_by_card(question, Servers(question)))
    users = best.prediction.load.concurrency
    assert best.prediction.outcome.tpot_seconds <= 0.09
    assert best.prediction.server.under(replace(question.load, concurrency=2 * users)).outcome.tpot_seconds > 0.09
    assert question.cost(best) == pytest.approx(least_cost_by_card(question, 1)["l4"], rel=0.05)


def test_machines_are_paid_for_whole_and_only_some_join():
    offers = [offer("l4", 1, 1.0), offer("l4", 8, 6.5), offer("l4", 8, 9.0, joins=True)]

    def rented(replica_gpus, replicas):
        rental = Rentals(offers, replica_gpus).cheapest(replicas)
        return rental.usd_per_hour, rental.instances, rental.room

    assert [rented(1, 6), rented(1, 7), rented(3, 3)] == [(6.0, 6, 6), (6.5, 1, 8), (13.0, 2, 4)]
    assert [rented(16, 2), rented(12, 1)] == [(36.0, 4, 2), (None, 2, 1)]


@pytest.mark.parametrize(
    ("gpus", "parallel", "splits"),
    [
        (2, None, [(2, 1, 1), (2, 1, 2), (1, 2, 1)]),
        (8, "expert", [(8, 1, 8)]),
        (8, "tensor,pipeline=2", [(4, 2, 1)]),
        (None, "tensor=4,expert=2", [(4, 1, 2)]),
        (None, "expert=4", [(4, 1, 4)]),
        (4, "expert=2", [(4, 1, 2)]),
    ],
)
def test_expert_shares_the_gpus_of_tensor(gpus, parallel, splits):
    assert splitting_of(gpus, parallel).splits(has_experts=True) == splits


@pytest.mark.parametrize(
    ("gpus", "parallel", "said"),
    [(4, "tensor=8", "agree"), (None, "tensor=4,expert=3", "divide"), (2, "fsdp", "no --parallel"), (2, "ddp", "load")],
)
def test_a_split_that_cannot_be_is_refused(gpus, parallel, said):
    with pytest.raises(dryfit.DryfitError, match=said):
        splitting_of(gpus, parallel)
