"""What a plan rents and what it charges, against arithmetic on a small price list."""

import json
import math
import shlex

import pytest
from small_models import LLAMA, PLAIN_PASS

import dryfit

MODEL = LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 2}
PINNED = {"seq": 512, "batch": 16} | PLAIN_PASS
OFFERS = """provider,instance,gpu,gpus,usd_per_hour,joins,network,date,spot_price
pods,p1,h100-sxm,1,2,no,,2020-01-01,1
pods,p8,h100-sxm,8,16,no,,2020-01-01,8
fabric,f8,h100-sxm,8,24,yes,3200,2020-01-01,
ethernet,e8,h100-sxm,8,23,yes,5,2020-01-01,
pods,m1,mi300x,1,1,no,,2020-01-01,
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("renting")
    (folder / "config.json").write_text(json.dumps(MODEL))
    (folder / "prices.csv").write_text(OFFERS)
    return str(folder / "config.json"), str(folder / "prices.csv")


@pytest.fixture(scope="module")
def plan(files):
    def planned(provider="pods", **options):
        return dryfit.plan(files[0], prices=files[1], provider=provider, **PINNED | options)

    return planned


def test_several_machines_come_only_from_offers_that_join_and_run_at_their_networks_speed(plan, files, cli):
    job = {"gpu": "h100-sxm", "tokens": "100B", "global_batch": 512, "max_gpus": 32}
    alone = plan(**job)
    deadline = alone.fastest.hours * 0.6
    assert alone.fastest.gpus == 8
    late = plan(**job, deadline=deadline)
    assert (late.plans, late.ruled_out[0].reason) == (
        [],
        "It cannot meet the deadline on 8, and no larger instance is listed, nor machines that join",
    )
    (joined,) = plan("pods,fabric,ethernet", **job, deadline=deadline).plans
    assert (joined.provider, joined.network_gbits, joined.usd_per_hour) == ("fabric", 3200, 24 * joined.instances)
    speed = json.loads(cli("speed", files[0], *joined.flags, "--json").stdout)
    assert speed["samples_per_second"] == pytest.approx(joined.samples_per_second)
    (slow,) = plan("ethernet", **job | {"gpus": joined.gpus}).plans
    assert slow.network_gbits == 5 and slow.samples_per_second < joined.samples_per_second / 2


def test_a_cluster_that_no_offer_makes_gets_no_price(plan):
    (own,) = plan(gpu="h100-sxm", gpus=16, samples=1e6).plans
    assert (own.usd, own.provider, own.instances, own.startup_hours) == (None, None, 2, 0)
    assert "nor do machines that join" in plan(gpus=16).ruled_out[0].reason


def test_every_machine_pays_for_start_up_and_for_whole_steps(plan):
    job = {"gpu": "h100-sxm", "gpus": 16, "samples": 1000, "global_batch": 256}
    (default,), (given,) = (plan("fabric", **job, startup=startup).plans for startup in (None, "45m"))
    assert 10 / 60 < default.startup_hours < 0.5
    assert given.steps == 4
    assert given.hours == pytest.approx(0.75 + 4 * 256 / given.samples_per_second / 3600)
    assert given.usd == pytest.approx(2 * 24 * given.hours)


def test_start_up_keeps_a_short_job_on_a_small_machine(tmp_path, files):
    (tmp_path / "bulk.csv").write_text("gpu,gpus,usd_per_hour\nh100-sxm,1,3\nh100-sxm,8,12\n")
    job = PINNED | {"gpu": "h100-sxm", "prices": tmp_path / "bulk.csv", "samples": 1e5, "global_batch": 1024}
    assert [dryfit.plan(files[0], startup=startup, **job).best.gpus for startup in (0, None)] == [8, 1]


@pytest.mark.parametrize(("samples", "global_batch"), [("50k", 64), (1e7, 1024), (100, 16)])
def test_a_small_job_gets_a_global_batch_that_leaves_it_enough_steps(plan, samples, global_batch):
    assert plan(gpu="h100-sxm", gpus=1, samples=samples).global_batch == global_batch


def test_a_job_smaller_than_a_step_warns(plan):
    result = plan(gpu="h100-sxm", gpus=1, samples=10, global_batch=64)
    assert result.plans[0].steps == 1
    assert any("less than one step" in warning for warning in result.warnings)


def test_spot_prices_come_with_an_allowance_for_interruptions(plan):
    (steady,), (spot,) = (plan(gpu="h100-sxm", gpus=8, tokens="100B", spot=spot).plans for spot in (False, True))
    assert (spot.is_spot, spot.usd_per_hour, steady.usd_per_hour) == (True, 8, 16)
    # Once a day it loses its start-up and half of the half hour since its checkpoint.
    assert spot.hours / steady.hours == pytest.approx(1 + (spot.startup_hours + 0.25) / 24, abs=1e-3)


@pytest.mark.parametrize("deadline", [None, 2])
def test_a_budget_alone_says_how_many_tokens_it_buys(plan, deadline):
    result = plan(gpu="h100-sxm", budget="$100", deadline=deadline)
    lead = result.plans[0]
    step_hours = result.global_batch / lead.samples_per_second / 3600
    hours = min(100 / lead.usd_per_hour, deadline or math.inf)
    assert lead.steps == math.floor((hours - lead.startup_hours) / step_hours)
    assert result.tokens == lead.tokens == lead.steps * result.global_batch * 512
    assert lead.usd <= 100 and (lead.gpus == 8 or not deadline)


def test_a_budget_that_start_up_would_use_up_buys_nothing(plan):
    result = plan(budget=0.05)
    assert (result.plans, result.changes) == ([], [])
    assert "before any machine has started" in result.explanation[0]


def test_an_extrapolated_winner_has_the_best_measured_plan_beside_it(plan):
    result = plan(tokens="10B")
    lead, measured = result.plans[0], result.best_measured
    assert (lead.gpu, lead.is_measured, measured.gpu, measured.is_measured) == ("mi300x", False, "h100-sxm", True)
    assert "extrapolated" in result.explanation[1] and measured.machine in result.explanation[1]
    assert [row.gpu for row in plan(tokens="10B", vendor="NVIDIA").plans] == ["h100-sxm"]


def test_the_simplest_within_the_error_leads(plan):
    result = plan(gpu="h100-sxm", tokens="100B")
    lead, best = result.plans[0], result.best
    assert best.parallel == "fsdp" and best.usd < lead.usd <= best.usd_high
    assert lead.gpus == 1 and "simplest" in result.explanation[0]
    assert plan(gpu="h100-sxm", tokens="100B", deadline=lead.hours * 1.01).plans[0].gpus == 8  # one might be late


def test_an_instance_with_too_little_host_memory_is_passed_over(tmp_path, files):
    (tmp_path / "hosts.csv").write_text(
        "gpu,instance,usd_per_hour,host_gib\nl40s,small,1,2\nl40s,large,1.2,64\nl4,s,1,2\n"
    )
    result = dryfit.plan(files[0], prices=tmp_path / "hosts.csv", provider="hosts", **PINNED)
    assert [row.instance for row in result.plans] == ["large"]
    assert "host memory" in result.ruled_out[0].reason


def test_the_chunked_loss_is_tried_only_where_the_job_can_use_it(config_file):
    wordy = LLAMA | {"vocab_size": 256_000, "num_hidden_layers": 1, "max_position_embeddings": 8192}
    capped = wordy | {"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"], "final_logit_softcapping": 30.0}
    job = {"seq": 8192, "gpu": "t4", "gpus": 1, "global_batch": 1}
    assert dryfit.plan(config_file(wordy), **job).plans[0].chunked_loss
    assert dryfit.plan(config_file(capped), **job).plans == []


@pytest.mark.parametrize("width", [80, 140])
def test_the_answer_fits_one_screen_and_its_next_command_runs(files, cli, tmp_path, monkeypatch, width):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dryfit._report.terminal._PIPED_WIDTH", width)
    job = ["plan", files[0], "--prices", files[1], "--provider", "pods,fabric", "--tokens", "10B", "--batch", 16]
    job += ["--checkpointing", "--chunked-loss"]
    brief, whole = cli(*job).stdout, cli(*job, "--verbose").stdout
    next_command = next(line for line in brief.splitlines() if line.startswith("Next"))
    emitted = cli(*shlex.split(next_command)[2:]).stdout
    assert max(len(brief.splitlines()), len(emitted.splitlines())) <= 32
    assert "Each card's best" in whole and "Each card's best" not in brief
    assert all(file.name in emitted for file in (tmp_path / "job").iterdir())
    assert "random weights" in " ".join(emitted.lower().split())


def test_an_instance_is_never_divided_into_smaller_machines(plan):
    result = plan("pods,fabric", gpu="h100-sxm", gpus_per_node=2, tokens="100B", by="time")
    assert {(row.gpus, row.instance) for row in result.plans + result.front} == {(1, "p1")}


def test_a_budget_for_a_cluster_with_no_price_is_refused_and_without_one_it_warns(plan):
    with pytest.raises(dryfit.DryfitError, match="16 of h100-sxm together have no known price"):
        plan(gpu="h100-sxm", gpus=16, tokens="1B", budget=100)
    assert "No listed offer joins 16" in plan(gpu="h100-sxm", gpus=16, tokens="1B").plans[0].warnings[0]


def test_ones_own_card_has_no_start_up_to_fit_into_the_deadline(files):
    job = PINNED | {"gpu": "rtx-4090", "gpus": 1, "tokens": "1M", "deadline": "5m"}
    own, rented = dryfit.plan(files[0], **job), dryfit.plan(files[0], provider="runpod", **job)
    assert own.plans and not rented.plans
    assert not any("deadline" in warning for warning in own.warnings)


def test_the_fastest_use_of_a_budget_counts_the_start_up(plan):
    assert plan("pods,fabric", gpu="h100-sxm", budget=15, by="time").best.gpus == 8
