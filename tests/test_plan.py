import json
import math

import pytest
import torch
from small_models import LLAMA, meta_blocks

import dryfit

ONE_BLOCK = LLAMA | {"num_hidden_layers": 1}
NO_LARGER = "It does not fit on 1, and no larger instance is listed, nor machines that join"


@pytest.fixture(scope="module")
def gpt2_plan():
    return dryfit.plan("gpt2", tokens=1e9, max_gpus=8)


def test_every_priced_card_has_a_row_or_a_reason_and_the_rows_add_up(gpt2_plan):
    cards = {card.id: card for card in dryfit.hardware().gpus if card.prices}
    assert sorted(row.gpu for row in gpt2_plan.plans + gpt2_plan.ruled_out) == sorted(cards)
    assert len(gpt2_plan.plans) > 0.6 * len(cards)
    assert [plan.usd for plan in gpt2_plan.plans[1:]] == sorted(plan.usd for plan in gpt2_plan.plans[1:])
    for plan in gpt2_plan.plans:
        assert plan.retraced and plan.steps == 1908  # of 2^19 tokens
        assert plan.hours == pytest.approx(plan.startup_hours + 1908 * 512 / plan.samples_per_second / 3600)
        assert plan.usd == pytest.approx(plan.hours * plan.usd_per_hour)
        assert plan.usd_low < plan.usd < plan.usd_high
        assert plan.peak_reserved_bytes <= 0.95 * cards[plan.gpu].memory_bytes
        assert plan.precision == ("amp-bf16" if cards[plan.gpu].has_bf16 else "amp-fp16")


@pytest.mark.parametrize("position", [0, 7, -1])
def test_a_plans_flags_reproduce_it(gpt2_plan, cli, position):
    plan = gpt2_plan.plans[position]
    memory, speed = (json.loads(cli(name, "gpt2", *plan.flags, "--json").stdout) for name in ("memory", "speed"))
    assert "--seq" in plan.flags
    assert (memory["fits"], memory["peak_reserved_bytes"]) == (True, plan.peak_reserved_bytes)
    assert speed["samples_per_second"] == pytest.approx(plan.samples_per_second)


def test_given_flags_are_pinned(config_file):
    pinned = {"batch": 3, "gpus": 2, "precision": "bf16", "checkpointing": True, "parallel": "fsdp"}
    result = dryfit.plan(config_file(ONE_BLOCK), samples=600, epochs=2, global_batch=24, optimizer="sgd", **pinned)
    assert result.samples == 1200
    for plan in result.plans:
        assert plan.to_dict().items() >= (pinned | {"accumulate": 4}).items()
        assert "sgd" in plan.flags
    reasons = {card.gpu: card.reason for card in result.ruled_out}
    assert "no bf16" in reasons["t4"]
    assert result.plans


def test_without_a_size_it_sorts_by_cost_per_sample():
    result = dryfit.plan(meta_blocks(1), args=(torch.ones(4, 256),), provider="aws,nebius", max_gpus=8)
    costs = [plan.usd_per_hour / plan.samples_per_second for plan in result.plans[1:]]
    assert costs == sorted(costs)
    assert {(plan.hours, plan.usd) for plan in result.plans} == {(None, None)}
    assert result.global_batch == 256


def test_a_model_too_large_for_one_card_is_sharded_or_ruled_out():
    leanest = {"batch": 1, "checkpointing": True, "chunked_loss": True}
    (plan,) = dryfit.plan("llama-3.2-3b", gpu="rtx-4090", seq=512, global_batch=8, parallel="fsdp", **leanest).plans
    assert plan.gpus >= 4


def test_when_nothing_fits_it_names_the_nearest_and_the_changes_that_would_fit(config_file, cli):
    model = config_file(LLAMA | {"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 4})
    nothing = dryfit.plan(model, gpu="t4", seq=512, global_batch=2)
    assert (nothing.plans, nothing.ruled_out[0].reason) == ([], NO_LARGER)
    assert "The nearest is 1x t4" in nothing.explanation[0]
    assert [change.flags[:2] for change in nothing.changes] == [
        ["--optimizer", "adamw-8bit"],
        ["--lora", "16"],
        ["--lora", "16"],
    ]
    for change in nothing.changes:
        assert json.loads(cli("memory", model, *change.plan.flags, "--json").stdout)["fits"]


def test_generation_is_priced_by_the_tokens_that_it_makes(config_file):
    (plan,) = dryfit.plan(config_file(ONE_BLOCK), mode="generate", seq=16, new_tokens=50, tokens=1e6, gpu="l4").plans
    assert plan.steps == math.ceil(1e6 / 50 / plan.batch / plan.gpus)
    assert plan.hours == pytest.approx(
        plan.startup_hours + plan.steps * plan.batch * plan.gpus / plan.samples_per_second / 3600
    )
    assert (plan.precision, plan.accumulate) == ("bf16", 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokens": 1e9}, "takes no tokens"),
        ({"samples": float("nan")}, "--samples cannot be"),
        ({"tokens": 1, "samples": 1}, "Keep one"),
        ({"epochs": 3}, "size of one epoch"),
        ({"global_batch": 10, "batch": 4}, "no multiple of 4"),
        ({"gpu": "rtx-3070", "budget": 5, "samples": 9}, "no known price"),
        ({"deadline": 5}, "the job's size"),
        ({"gpu": "l4", "vendor": "amd"}, "not made by"),
        ({"spot": True}, "spot"),
        ({"samples": 9, "deadline": "soon"}, "--deadline cannot be"),
        ({"provider": "lamda"}, "Did you mean lambda"),
        ({"by": "luck"}, "--by cannot be"),
        ({"gpus": 16, "max_gpus": 8}, "Lower it"),
    ],
)
def test_jobs_that_make_no_sense_are_refused(options, message):
    with pytest.raises(dryfit.DryfitError, match=message):
        dryfit.plan(meta_blocks(), input="256", **options)


def test_searches_pass_over_a_batch_that_the_model_cannot_run():
    model, options = torch.nn.Sequential(torch.nn.Linear(4096, 4096), torch.nn.BatchNorm1d(4096)), {"gpu": "t4"}
    options["args"] = (torch.ones(8, 4096),)
    assert dryfit.plan(model, **options).plans[0].batch == 256
    assert dryfit.rank(model, max_gpus=1, **options).systems[0].throughput["Sequential"] > 0
    assert dryfit.memory(model, find_max_batch=True, **options).max_batch > 10_000


def test_flags_override_what_a_saved_trace_brings(config_file, tmp_path, cli):
    dryfit.trace(config_file(LLAMA), seq=64, batch=4, parallel="fsdp=2,tensor=2", accumulate=3, output=tmp_path / "t")
    (plan,) = dryfit.plan(tmp_path / "t", gpu="l4", global_batch=4).plans
    speed = json.loads(cli("speed", tmp_path / "t", *plan.flags, "--json").stdout)
    assert (plan.gpus, plan.accumulate, speed["samples_per_second"]) == (1, 1, plan.samples_per_second)


def test_one_cards_caveat_stays_with_that_card(tmp_path):
    (tmp_path / "prices.csv").write_text("gpu,usd_per_hour\nmi250,1\n")
    plans = dryfit.plan(meta_blocks(1), input="256", batch=256, prices=tmp_path / "prices.csv", max_gpus=1).plans
    assert [plan.gpu for plan in plans if any("two devices" in warning for warning in plan.warnings)] == ["mi250"]


@pytest.mark.parametrize("samples", [3, 5000])
def test_an_inference_job_takes_no_less_than_its_steps(samples, cli, config_file):
    model = config_file(ONE_BLOCK)
    (plan,) = dryfit.plan(model, mode="infer", seq=64, samples=samples, gpu="l40s", by="time", max_gpus=16).plans
    assert plan.hours * 3600 >= json.loads(cli("speed", model, *plan.flags, "--json").stdout)["step_seconds"] * 0.75
    assert plan.gpus * plan.batch <= max(samples / 10, 8)


def test_a_share_of_an_instance_is_said_to_be_one():
    (plan,) = dryfit.plan(meta_blocks(1), input="256", batch=256, gpu="rtx-a5000", gpus=1).plans
    assert (plan.instance, plan.usd_per_hour) == (None, 2.16 / 8)
    assert any("renting may cost more" in warning for warning in plan.warnings)


@pytest.mark.parametrize(("text", "hours"), [("36", 36), ("90m", 1.5), ("2 hrs", 2), ("1d12h", 36), ("3 Days", 72)])
def test_deadlines_as_people_write_them(text, hours):
    assert (
        dryfit.plan(meta_blocks(1), input="256", gpu="t4", batch=256, samples=9, deadline=text).deadline_hours == hours
    )
