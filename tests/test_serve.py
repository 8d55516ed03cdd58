"""`serve` as its users meet it: pinned and searched, at and beyond its limits, saved, and given bad input."""

import csv
import json
import shlex

import pytest
from served_models import LLAMA_8B
from small_models import TINY_LLAMA

import dryfit

LOAD = {"seq": 600, "new_tokens": 40}
ONE_L4 = {"gpu": "l4", "gpus": 1, **LOAD}


@pytest.fixture
def untraced(monkeypatch):
    monkeypatch.setattr("dryfit._commands.serve.api.served_model", lambda _: LLAMA_8B)


@pytest.fixture
def serve(untraced):
    return lambda **options: dryfit.serve("llama-3-8b", **options)


def test_a_pinned_replica_is_priced_by_arithmetic_and_saves(serve, cli, tmp_path):
    result = serve(**ONE_L4, concurrency=8, quant=None, parallel=None, rate=None, output=tmp_path / "saved.json")
    (pinned,) = result.deployments
    assert (pinned.replicas, pinned.parallel, pinned.quant, pinned.usd_per_hour) == (1, None, None, 0.39)
    assert pinned.usd_per_million_tokens == pytest.approx(0.39 / 3600 / pinned.output_tokens_per_second * 1e6)
    assert pinned.usd_per_million_tokens_low < pinned.usd_per_million_tokens < pinned.usd_per_million_tokens_high
    assert pinned.kv_cache_tokens == pytest.approx(pinned.kv_cache_bytes / (32 * 2 * 8 * 128 * 2), rel=0.01)
    assert pinned.tpot_seconds > 16e9 / 300e9  # each step reads the weights
    point = next(point for point in result.curve if point.concurrency == 8)
    assert (point.ttft_seconds, point.tpot_seconds) == (pinned.ttft_seconds, pinned.tpot_seconds)
    by_flags = {shlex.join(each.flags): each.deployment for each in result.alternatives}
    assert by_flags["--kv-dtype fp8"].kv_cache_tokens > 1.5 * pinned.kv_cache_tokens
    assert by_flags["--quant int4"].tpot_seconds < pinned.tpot_seconds

    assert dryfit.show(tmp_path / "saved.json") == result
    assert cli("show", tmp_path / "saved.json", "-o", tmp_path / "rows.csv").exit_code == 0
    (row,) = csv.DictReader((tmp_path / "rows.csv").read_text().splitlines())
    assert float(row["tpot_seconds"]) == pinned.tpot_seconds


def test_a_pinned_replica_that_misses_a_limit_is_returned_with_what_would_meet_it(serve):
    result = serve(**ONE_L4, concurrency=24, tpot="100ms")
    (pinned,) = result.deployments
    assert pinned.replicas == 1 and not pinned.meets_limits and "over --tpot 100 ms" in result.warnings[0]
    assert result.remedy.replicas > 1 and result.remedy.tpot_seconds <= 0.1
    within, beyond = (serve(**ONE_L4, concurrency=result.most_users + more).deployments[0] for more in (0, 1))
    assert within.tpot_seconds <= 0.1 < beyond.tpot_seconds


def test_a_limit_that_is_only_just_met_comes_with_a_safe_deployment(serve):
    just = serve(**ONE_L4, concurrency=12).deployments[0].tpot_seconds * 1.01
    result = serve(gpu="l4", **LOAD, concurrency=12, tpot=just)
    first = result.deployments[0]
    assert first.meets_limits and not first.meets_limits_safely and "within its error" in result.warnings[0]
    assert result.safe.tpot_seconds_high <= just and result.safe.usd_per_hour > first.usd_per_hour


def test_a_limit_that_only_the_benchmark_would_miss_is_warned_of(serve):
    drifting, in_step = (serve(**ONE_L4, concurrency=8, requests=n).deployments[0].ttft_seconds for n in (None, 80))
    between = (drifting + in_step) / 2
    assert "--requests 80 plans for that" in serve(**ONE_L4, concurrency=8, ttft=between).warnings[-1]
    assert not serve(**ONE_L4, concurrency=8, ttft=between, requests=80).deployments[0].meets_limits
    assert not serve(**ONE_L4, concurrency=8, ttft=3 * in_step).warnings


def test_with_no_limit_users_are_not_served_by_keeping_them_waiting(serve):
    found = serve(gpu="l4", **LOAD, concurrency=300).deployments[0]
    assert found.replicas * found.gpus > 1
    assert found.ttft_seconds <= 10 or found.replicas * min(found.max_concurrency, found.max_seqs) >= 300


def test_a_shared_prefix_is_held_once_so_that_more_users_run(serve):
    result = serve(gpu="l4", gpus=1, seq=2048, shared_prefix=1920, new_tokens=64, concurrency=60, max_seqs=64)
    (pinned,) = result.deployments
    assert pinned.max_concurrency == (pinned.kv_cache_tokens - 1920) // (128 + 64) >= 60
    assert pinned.running_requests > 50 and not any("wait for others" in warning for warning in result.warnings)


def test_an_fp8_cache_that_was_not_asked_for_is_on_the_first_screen_and_can_be_turned_off(serve, cli):
    flags = ("--gpu", "l4", "--gpus", 1, "--quant", "nvfp4", "--concurrency", 2)
    assert "--kv-dtype bf16 turns it off" in " ".join(cli("serve", "llama-3-8b", *flags).stdout.split())
    (whole,) = serve(**ONE_L4, quant="nvfp4", kv_dtype="bf16", concurrency=2).deployments
    assert whole.kv_dtype == "bf16" and "--kv-cache-dtype bfloat16" in whole.command
    assert not any("fp8" in warning for warning in whole.warnings)


def test_a_rate_that_cannot_be_sustained_has_no_latency_unless_it_ends(serve, cli):
    done = cli("serve", "llama-3-8b", "--gpu", "l4", "--gpus", 1, "--seq", 600, "--rate", 5, "--json")
    endless = json.loads(done.stdout, parse_constant=pytest.fail)["deployments"][0]
    assert not endless["is_sustained"] and endless["ttft_seconds"] is endless["tpot_seconds"] is None
    assert endless["greatest_rate"] < 5
    counted = serve(gpu="l4", gpus=1, seq=600, rate=5, requests=10)
    assert counted.deployments[0].ttft_seconds > 0 and "cannot sustain --rate 5" in counted.warnings[0]


def test_where_nothing_meets_the_limits_the_nearest_is_named(serve, tmp_path):
    result = serve(gpu="l4", **LOAD, concurrency=2, tpot="1ms", emit=tmp_path / "job")
    assert not result.deployments and "over --tpot 1.00 ms" in result.explanation[0]
    assert result.nearest.parallel == "tensor=2" and not (tmp_path / "job").exists()


def test_a_load_beyond_the_most_replicas_says_so(serve):
    assert "stops at 10,000 replicas" in serve(gpu="l4", parallel="tensor", **LOAD, rate=1e6).explanation[1]


def test_users_who_get_no_request_are_not_said_to_wait(serve):
    assert not serve(**ONE_L4, concurrency=500, requests=5).warnings


def test_lengths_come_from_a_data_set_and_emit_predicts_the_same_replica(untraced, config_file, tmp_path):
    rows = [{"prompt": "word " * words, "completion": "word " * 16} for words in (80, 880)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = {"gpu": "l4", "parallel": "tensor", "quant": "fp8", "kv_dtype": "fp8", "emit": tmp_path / "job"}
    result = dryfit.serve(config_file(TINY_LLAMA), data=tmp_path / "rows.jsonl", concurrency=6, **options)
    assert result.workload.seq == pytest.approx(5 * 480 / 4, rel=0.02)  # with no tokenizer, four bytes are a token
    (predicted,) = dryfit.show(tmp_path / "job/prediction.json").deployments
    assert predicted.command == result.deployments[0].command


def test_a_card_without_a_price_is_served_and_one_that_is_too_small_says_what_would_start(serve):
    own = serve(gpu="rtx-pro-6000-maxq", gpus=2, **LOAD, concurrency=2)
    assert [(d.parallel, d.usd_per_hour) for d in own.deployments] == [("tensor=2", None), ("pipeline=2", None)]
    with pytest.raises(dryfit.DryfitError, match=r"would start with --gpus 2 --parallel tensor=2"):
        serve(gpu="t4", gpus=1, **LOAD, concurrency=2)


def test_the_terminal_answers_first_and_the_page_has_a_chart(untraced, cli, tmp_path):
    flags = ("--gpu", "l4", "--seq", 600, "--new-tokens", 40, "--concurrency", 4, "--ttft", "2s")
    lines = cli("serve", "llama-3-8b", *flags, "-o", tmp_path / "page.html").stdout.splitlines()
    assert lines[3].split()[:2] == ["Rent", "l4"] and "$0.39 an hour, $285 a month" in lines[4]
    assert len(lines) <= 32 and any(line.startswith("Start  vllm serve") for line in lines)
    assert "Output tokens a second" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"lora": 8}, "serve cannot honour --lora"),
        ({"batch": 8}, "serve cannot honour --batch"),
        ({"mode": "train"}, "generation only"),
        ({"ttft": "soon"}, "such as 2s or 50ms"),
        ({"tpot": 0}, "--tpot cannot be 0"),
        ({"concurrency": "0"}, "--concurrency cannot be 0: "),
        ({"quant": "nf4"}, "Use int4"),
        ({"engine_version": 0.1}, "should be a text"),
        ({"tokenizer": "gpt2"}, "needs --data"),
        ({"seq": 100, "shared_prefix": 101}, "part of the prompt"),
        ({"seq": "1m"}, "allows 131,072 tokens"),
        ({"gpu": "mi300x", "engine": "trtllm"}, "NVIDIA's GPUs only"),
    ],
)
def test_bad_input_is_refused_by_name(serve, options, said):
    with pytest.raises(dryfit.DryfitError, match=said):
        serve(**options)
