"""The planner against trying everything with `memory` and `speed`."""

import json
import random
from itertools import product

import pytest
from small_models import LLAMA

import dryfit
from dryfit._commands.plan.api import _search
from dryfit._commands.plan.space import Job
from dryfit._hardware.gpus import GIB
from dryfit._hardware.prices import builtin_offers
from dryfit._predict.session import ModelSession
from dryfit._predict.stepping import Step

PRICES = {("linked", 1): 2.0, ("linked", 2): 3.6, ("linked", 4): 8.0, ("plain", 2): 1.0, ("plain", 4): 2.1}
USABLE_GIB = {"linked": 6, "plain": 4.5}
# Eight blocks are enough for the planner to let three stand for them all.
MODEL = LLAMA | {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "vocab_size": 8192}
SAMPLES, GLOBAL_BATCH = 1e6, 8


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("world")
    likes = {"linked": "a100-sxm-40gb", "plain": "rtx-3090"}
    cards = "".join(f"{name},{like},{USABLE_GIB[name]}\n" for name, like in likes.items())
    (folder / "cards.csv").write_text("id,like,usable_gib\n" + cards)
    offers = "".join(f"{name},{count},{usd},mine\n" for (name, count), usd in PRICES.items())
    (folder / "prices.csv").write_text("gpu,gpus,usd_per_hour,provider\n" + offers)
    (folder / "config.json").write_text(json.dumps(MODEL))
    return (
        str(folder),
        {"hardware": folder / "cards.csv", "seq": 512},
        {"prices": folder / "prices.csv", "provider": "mine"},
    )


@pytest.fixture(scope="module")
def everything(world):
    """(card, dollars, hours, joules for a sample) of every set-up that fits."""
    session, rows = ModelSession(world[0], None, None, None, world[1] | {"precision": "amp-bf16"}), []
    kinds = ("ddp", "zero1", "zero2", "fsdp", "hybrid")
    for ((card, gpus), usd), stages, tensor, kind in product(PRICES.items(), (1, 2, 4), (1, 2, 4), kinds):
        replicas, remainder = divmod(gpus, stages * tensor)
        if remainder or (replicas == 1 and kind != "ddp") or (kind == "hybrid" and replicas < 4):
            continue
        for batch, checkpointing in product((1, 2, 4, 8), (False, True)):
            if (accumulate := GLOBAL_BATCH // replicas // batch) < stages:
                continue
            parallel = "ddp=2,fsdp=2" if kind == "hybrid" else f"pipeline={stages},{kind}={replicas},tensor={tensor}"
            workload = session.workload.replace(
                gpu=card, parallel=parallel, batch=batch, accumulate=accumulate, checkpointing=checkpointing
            )
            step = Step(session.trace(workload), session.gpu(workload))
            footprint = step.footprint()
            if footprint.capacity_bytes - footprint.peak_reserved_bytes >= 0.05 * USABLE_GIB[card] * GIB:
                speed = step.speed()
                hours = SAMPLES / speed.samples_per_second / 3600
                rows.append((card, hours * usd, hours, speed.joules_per_sample))
    return rows


def planned(world, **options):
    return dryfit.plan(world[0], samples=SAMPLES, global_batch=GLOBAL_BATCH, **world[1], **world[2], **options)


@pytest.mark.parametrize(
    ("by", "column", "key"), [("cost", 1, "usd"), ("time", 2, "hours"), ("energy", 3, "joules_per_sample")]
)
def test_each_cards_plan_is_the_best_of_all(world, everything, by, column, key):
    result = planned(world, by=by, exact=by == "cost")
    best = {card: min(row[column] for row in everything if row[0] == card) for card in USABLE_GIB}
    assert {plan.gpu: getattr(plan, key) for plan in result.plans} == pytest.approx(best)
    assert (result.optimality_gap, getattr(result.plans[0], key)) == (0, pytest.approx(min(best.values())))
    assert result.cheapest.usd == pytest.approx(min(row[1] for row in everything))
    assert result.fastest.hours == pytest.approx(min(row[2] for row in everything))
    for point in result.front if by == "cost" else ():
        assert not any(usd < point.usd * 0.999 and hours < point.hours * 0.999 for _, usd, hours, _ in everything)


@pytest.mark.parametrize("share", [0.02, 0.2, 0.6])
def test_a_deadline_and_a_budget_give_the_best_within_them(world, everything, share):
    usd, hours = (sorted(row[column] for row in everything)[int(share * len(everything))] * 1.0001 for column in (1, 2))
    assert planned(world, deadline=hours).plans[0].usd == pytest.approx(min(r[1] for r in everything if r[2] <= hours))
    in_budget = planned(world, budget=usd, by="time").plans[0]
    assert in_budget.hours == pytest.approx(min(row[2] for row in everything if row[1] <= usd))


def test_limits_that_nothing_meets_name_the_nearest(world, everything):
    late, dear = planned(world, deadline="1m"), planned(world, budget=0.01)
    assert (late.plans, late.deadline_hours, late.changes) == ([], 1 / 60, [])
    assert f"takes {min(row[2] for row in everything):,.3g} hours" in late.explanation[0]
    assert f"costs ${min(row[1] for row in everything):,.2f}" in dear.explanation[0]
    assert {card.reason for card in dear.ruled_out} == {"It costs more than the budget"}


def test_ties_are_named_and_the_simplest_is_among_them(world):
    result = planned(world, by="time")
    best = result.plans[0]
    assert result.simplest.hours <= best.hours_high
    for plan in result.plans:
        assert plan.within_error == (plan.hours <= best.hours_high and plan.hours_low <= best.hours)


def test_ones_own_machine_needs_no_price(config_file):
    result = dryfit.plan(config_file(LLAMA), gpu="rtx-3070", gpus=3, global_batch=12, samples=1e5)
    (plan,) = result.plans
    assert (plan.gpus, plan.usd, plan.provider) == (3, None, None)
    assert plan.hours == pytest.approx(1e5 / plan.samples_per_second / 3600)


def test_a_deep_models_winner_is_retraced_and_its_estimated_rows_are_near_their_own(cli):
    result = dryfit.plan("llama-3-8b", seq=2048, tokens=1e8, provider="nebius,lambda", max_gpus=8, global_batch=32)
    assert result.plans[0].retraced
    for plan in (result.plans[0], next(plan for plan in result.plans if not plan.retraced)):
        speed = json.loads(cli("speed", "llama-3-8b", *plan.flags, "--json").stdout)
        assert speed["fits"]
        assert speed["samples_per_second"] == pytest.approx(plan.samples_per_second, rel=1e-9 if plan.retraced else 0.1)


@pytest.mark.parametrize(
    ("options", "global_batch"),
    [
        ({"mode": "generate", "new_tokens": 40}, None),
        ({"mode": "infer"}, None),
        ({"lora": 4}, 16),
        ({"compile": True}, 16),
    ],
    ids=str,
)
def test_no_bound_is_above_the_full_estimate(config_file, options, global_batch):
    session = ModelSession(config_file(MODEL), None, None, None, options | {"seq": 256})
    job = Job(session.reference_trace().workload, session.pinned, global_batch, None, max_gpus=4)
    search = _search(session, job, {"h100-sxm": [offer for offer in builtin_offers() if offer.gpu == "h100-sxm"]})
    for candidate in random.Random(0).sample([c for c in search.candidates.everything() if c.way.batch <= 4], 6):
        search.retrace(candidate)
        assert candidate.need.least_bytes <= candidate.outcome.peak_reserved_bytes
        assert 0.99 * candidate.pace.least_seconds <= candidate.outcome.step_seconds
