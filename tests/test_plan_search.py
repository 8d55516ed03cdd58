"""The planner against trying everything with `memory` and `speed`."""

import json
import math
from itertools import product

import pytest
from small_models import LLAMA, MIXTRAL, PLAIN_PASS

import dryfit
from dryfit._commands.plan import api
from dryfit._hardware.gpus import GIB
from dryfit._predict.predict import predict
from dryfit._predict.session import ModelSession
from dryfit._predict.shared_work import SharedWork

PRICES = {("linked", 1): 2.0, ("linked", 2): 3.6, ("linked", 4): 8.0, ("plain", 2): 1.0, ("plain", 4): 2.1}
USABLE_GIB = {"linked": 6, "plain": 4.5}
# Seven blocks are enough for the planner to fold them.
MODEL = LLAMA | {"hidden_size": 1024, "intermediate_size": 5120, "num_hidden_layers": 7, "vocab_size": 8192}
SAMPLES, GLOBAL_BATCH = 1e6, 4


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
    misfits, shared, kinds = 0, SharedWork(), ("ddp", "zero1", "zero2", "fsdp", "hybrid")
    for ((card, gpus), usd), stages, tensor, kind in product(PRICES.items(), (1, 2, 4), (1, 2, 4), kinds):
        replicas, remainder = divmod(gpus, stages * tensor)
        if remainder or (replicas == 1 and kind != "ddp") or (kind == "hybrid" and replicas < 4):
            continue
        for batch, checkpointing in product((1, 2, 4), (False, True)):
            if (accumulate := GLOBAL_BATCH // replicas // batch) < stages:
                continue
            parallel = "ddp=2,fsdp=2" if kind == "hybrid" else f"pipeline={stages},{kind}={replicas},tensor={tensor}"
            workload = session.workload.replace(
                gpu=card, parallel=parallel, batch=batch, accumulate=accumulate, checkpointing=checkpointing
            )
            step = predict(session.trace(workload), session.gpu(workload), shared)
            footprint = step.footprint()
            if footprint.capacity_bytes - footprint.peak_reserved_bytes >= 0.05 * USABLE_GIB[card] * GIB:
                speed = step.speed()
                hours = SAMPLES / speed.samples_per_second / 3600
                rows.append((card, hours * usd, hours, speed.joules_per_sample))
            else:
                misfits += 1
    assert misfits and len(rows) > 50  # so that memory has a say, and there is much to choose from
    return rows


def planned(world, **options):
    return dryfit.plan(
        world[0],
        samples=SAMPLES,
        global_batch=GLOBAL_BATCH,
        startup=0,
        **world[1],
        **world[2],
        **{"chunked_loss": False} | options,
    )


@pytest.mark.parametrize(
    ("by", "column", "key"), [("cost", 1, "usd"), ("time", 2, "hours"), ("energy", 3, "joules_per_sample")]
)
def test_each_cards_plan_is_the_best_of_all(world, everything, by, column, key):
    result = planned(world, by=by, exact=by == "cost")
    best = {card: min(row[column] for row in everything if row[0] == card) for card in USABLE_GIB}
    assert (result.optimality_gap, getattr(result.best, key)) == (0, pytest.approx(min(best.values())))
    assert [getattr(plan, key) for plan in result.plans[1:]] == pytest.approx(
        [best[plan.gpu] for plan in result.plans[1:]]
    )
    assert result.cheapest.usd == pytest.approx(min(row[1] for row in everything))
    assert result.fastest.hours == pytest.approx(min(row[2] for row in everything))
    for point in result.front if by == "cost" else ():
        assert not any(usd < point.usd * 0.999 and hours < point.hours * 0.999 for _, usd, hours, _ in everything)


@pytest.mark.parametrize("share", [0.02, 0.4])
def test_a_deadline_and_a_budget_give_the_best_within_them(world, everything, share):
    usd, hours = (sorted(row[column] for row in everything)[int(share * len(everything))] * 1.0001 for column in (1, 2))
    assert planned(world, deadline=hours).best.usd == pytest.approx(min(r[1] for r in everything if r[2] <= hours))
    in_budget = planned(world, budget=usd, by="time").best
    assert in_budget.hours == pytest.approx(min(row[2] for row in everything if row[1] <= usd))


def test_limits_that_nothing_meets_name_the_nearest(world, everything):
    late, dear = planned(world, deadline="1m"), planned(world, budget=0.01)
    assert (late.plans, late.deadline_hours, late.changes) == ([], 1 / 60, [])
    assert f"takes {min(row[2] for row in everything):,.3g} hours" in late.explanation[0]
    assert f"costs ${min(row[1] for row in everything):,.2f}" in dear.explanation[0]
    assert {card.reason for card in dear.ruled_out} == {"It costs more than the budget"}


def test_ties_are_named_and_the_simplest_is_among_them(world):
    result = planned(world, by="time")
    best = result.best
    assert result.plans[0] == result.simplest and result.simplest.hours <= best.hours_high
    for plan in result.plans:
        assert plan.within_error == (plan.hours <= best.hours_high and plan.hours_low <= best.hours)


def test_ones_own_machine_needs_no_price(config_file):
    result = dryfit.plan(config_file(LLAMA), gpu="rtx-3070", gpus=3, global_batch=12, samples=1e5, **PLAIN_PASS)
    (plan,) = result.plans
    assert (plan.gpus, plan.usd, plan.provider) == (3, None, None)
    assert plan.hours == pytest.approx(12 * math.ceil(1e5 / 12) / plan.samples_per_second / 3600)


def every_row(result):
    rows = [*result.plans, *result.front, result.simplest, *(change.plan for change in result.changes)]
    return {tuple(row.flags): row for row in rows}.values()


DEEP_EXPERTS = MIXTRAL | {"hidden_size": 1024, "intermediate_size": 1024, "num_hidden_layers": 7}


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        (MODEL, {"global_batch": GLOBAL_BATCH, "by": "time"}),
        (MODEL, {"global_batch": 4, "parallel": "pipeline=2,tensor=2", "lora": 4}),
        # Experts run other kernels at a small batch than at a large one, so neither may be scaled to the other.
        (DEEP_EXPERTS, {"mode": "generate", "new_tokens": 3, "samples": 5e3, "max_gpus": 2}),
    ],
    ids=["dense", "pipeline", "experts"],
)
def test_every_rows_flags_give_its_very_figures_in_memory_and_speed(world, config_file, cli, settings, options):
    model = config_file(settings)
    result = dryfit.plan(model, **world[1], **world[2], **options)
    assert len(result.plans) == 2
    for row in every_row(result):
        memory, speed = (json.loads(cli(name, model, *row.flags, "--json").stdout) for name in ("memory", "speed"))
        assert (row.retraced, memory["fits"], memory["peak_reserved_bytes"]) == (True, True, row.peak_reserved_bytes)
        assert speed["samples_per_second"] == pytest.approx(row.samples_per_second, rel=1e-9)
        assert speed["samples_per_second"] / speed["step_seconds_high"] * speed["step_seconds"] == pytest.approx(
            row.samples_per_second_low
        )
        assert set(speed["warnings"]) <= set(row.warnings)


def test_when_the_budget_ends_it_shows_fewer_rows_and_says_so(world, everything, monkeypatch):
    monkeypatch.setattr(api, "budget_seconds", lambda _: 1.0)
    result = planned(world)
    (plan,), (left_out,) = result.plans, result.ruled_out
    assert any(plan.usd == pytest.approx(usd) for card, usd, _, _ in everything if card == plan.gpu)
    assert result.best.usd * (1 - result.optimality_gap) <= min(row[1] for row in everything)
    assert "budget ended" in left_out.reason and "no row for 1 of the cards" in result.warnings[-1]


def test_the_cache_changes_no_answer(world):
    job = {"by": "energy", "gpus": 2, "batch": 1, "checkpointing": False}
    first, again, uncached = (planned(world, **job, no_cache=no_cache).to_dict() for no_cache in (False, False, True))
    assert first == again == uncached and first["plans"]
