"""`show` and `compare` on the JSON of serving benchmarks, and the way from a prediction to its measurement."""

import json
import math
import shlex
from pathlib import Path

import pytest

import dryfit

# As `vllm bench serve` saved them against a mock server: 0.19 appended two runs, the second with --save-detailed.
SWEEP = Path(__file__).with_name("samples") / "vllm_bench_serve.jsonl"
POISSON, FAILING = map(json.loads, SWEEP.read_text().splitlines())
TINY = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "vocab_size": 99}
TINY |= {"num_attention_heads": 4, "architectures": ["LlamaForCausalLM"]}
PINNED = {"gpu": "l4", "gpus": 1, "seq": 199, "new_tokens": 4}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "tiny.json"
    path.write_text(json.dumps(TINY))
    return str(path)


@pytest.fixture(scope="module")
def emitted(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("emitted")
    return dryfit.serve(model, **PINNED, concurrency=2, emit=folder), folder


@pytest.fixture(scope="module")
def predicted(emitted):
    return dryfit.show(emitted[1] / "prediction.json")


def measured(deployment, slowdown=1.0, **fields):
    """Return what the deployment's benchmark would save, if it were so many times as slow as predicted."""
    metadata = dict(word.split("=", 1) for word in shlex.split(deployment.bench_command) if "=" in word)
    run = {"request_rate": "inf", "max_concurrency": 2, "num_prompts": 20, "completed": 20}
    run |= {"total_input_tokens": 20 * 199, "total_output_tokens": 20 * 4}
    run |= {"output_throughput": deployment.output_tokens_per_second / slowdown}
    for name in ("ttft", "tpot"):
        run[f"mean_{name}_ms"] = 1000 * slowdown * getattr(deployment, f"{name}_seconds")
        run[f"p99_{name}_ms"] = 1000 * slowdown * getattr(deployment, f"{name}_seconds_p99")
    return json.dumps(POISSON | metadata | run | fields)


def test_appended_runs_are_read_with_their_loads_and_failures(cli):
    bench = dryfit.show(SWEEP)
    first, second = bench.runs
    assert (first.rate, first.concurrency, first.requests, first.seq, first.new_tokens) == (20, None, 8, 199, 4)
    assert (first.ttft_seconds, first.tpot_seconds_p99) == pytest.approx((0.04863815, 0.01289487))
    assert (second.rate, second.concurrency, second.failed_requests, second.new_tokens) == (None, 2, 2, 7)
    assert bench.warnings == ["Run 2: 2 of 8 requests failed (Internal Server Error), and are left out"]
    assert "dryfit serve meta-llama/Meta-Llama-3-8B --gpu GPU" in cli("show", SWEEP).stdout


def test_a_list_an_older_release_and_sglangs_file_are_read_alike(shown):
    assert shown("Runs:\n" + json.dumps([POISSON, FAILING], indent=2)).runs == dryfit.show(SWEEP).runs
    older = {key: value for key, value in FAILING.items() if key not in ("failed", "max_concurrency", "p99_ttft_ms")}
    (run,) = shown(json.dumps(older)).runs
    assert (run.failed_requests, run.ttft_seconds_p99) == (2, None)
    sglangs = {key: value for key, value in FAILING.items() if key not in ("failed", "num_prompts", "model_id")}
    sglangs |= {"request_rate": math.inf, "server_info": {"model_path": "a/b", "model_type": "x", "api_key": "secret"}}
    bench = shown(json.dumps(sglangs))
    assert (bench.runs[0].model, bench.runs[0].rate, bench.runs[0].requests) == ("a/b", None, 8)
    assert "secret" not in bench.to_json()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SWEEP.read_text()[:-40], "cut short"),
        (json.dumps(POISSON | {"mean_ttft_ms": math.nan}), "mean_ttft_ms"),
        (json.dumps(POISSON | {"completed": -1}), "completed"),
        (json.dumps(POISSON | {"completed": 0, "output_throughput": 0}), "No request"),
        (json.dumps(POISSON) + "\nagain\n" + json.dumps(POISSON), "line 2"),
        ('{"output_throughput": 1}\n' * 1001, "over 1,000 runs"),
    ],
    ids=range(6),
)
def test_a_damaged_file_is_refused(shown, text, message):
    with pytest.raises(dryfit.DryfitError, match=message):
        shown(text)


def test_the_benchmarks_metadata_gives_the_prediction_that_was_emitted(shown, predicted, tmp_path):
    bench = shown(measured(predicted.deployments[0]), output=tmp_path / "saved.json")
    checks = bench.runs[0].checks
    assert len(checks) == 5 and [check.error for check in checks] == pytest.approx([0] * 5) and not bench.warnings
    assert dryfit.show(tmp_path / "saved.json") == bench


def test_an_error_outside_the_range_and_another_load_or_set_up_are_named(predicted, emitted, tmp_path):
    path, saved = tmp_path / "run.json", emitted[1] / "prediction.json"
    path.write_text(measured(predicted.deployments[0], 10, max_concurrency=4, dryfit_gpu="t4"))
    bench = dryfit.show(saved, path).files[1].result
    assert [check.error for check in bench.runs[0].checks] == pytest.approx([-0.9] * 4 + [9])
    assert [check.is_in_range for check in bench.runs[0].checks] == [False, None, False, None, False]
    set_up, load, outside = bench.warnings
    assert set_up.endswith("gpu l4 against t4") and load.endswith("2 users against 4 users") and "Outside" in outside
    comparison = dryfit.compare(saved, path, fail_over=5)
    assert comparison.failed and [row.ratio for row in comparison.rows] == pytest.approx([10] * 5)
    assert [row.ratio for row in dryfit.compare(path, saved).rows] == pytest.approx([0.1] * 5)


def test_a_run_is_of_one_replica_or_of_all_as_its_load_says(predicted, tmp_path):
    one = predicted.deployments[0]
    three = {"replicas": 3, "concurrency": 6, "output_tokens_per_second": 3 * one.output_tokens_per_second}
    serving = predicted.model_copy(update={"deployments": [one.model_copy(update=three)], "requests": None})
    for users, ratio in ((2, 1), (6, 3)):
        (tmp_path / "run.json").write_text(measured(one, max_concurrency=users))
        comparison = dryfit.compare(serving, tmp_path / "run.json")
        assert comparison.rows[-1].ratio == pytest.approx(ratio) and "loads differ" not in str(comparison.warnings)


def test_metadata_runs_no_code_and_a_fault_in_it_leaves_the_measurements(shown, predicted, tmp_path):
    (tmp_path / "factory.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for fields in ({"dryfit_model": f"{tmp_path}/factory.py:model"}, {"dryfit_tensor": "x"}, {"dryfit_gpu": "none"}):
        bench = shown(measured(predicted.deployments[0], **fields))
        assert "could not be predicted" in bench.warnings[0] and bench.runs[0].ttft_seconds
    assert not (tmp_path / "ran").exists()


def test_emit_lists_its_files_and_keeps_what_is_there(model, emitted):
    serving, folder = emitted
    assert sorted(serving.emitted.files) == sorted(path.name for path in folder.iterdir())
    assert serving.emitted.command == f"cd {folder} && bash setup.sh && bash start.sh"
    with pytest.raises(dryfit.DryfitError, match="new or empty"):
        dryfit.serve(model, **PINNED, emit=folder)


def test_generation_says_what_it_models_and_its_serve_command_runs(cli, model):
    speed = dryfit.speed(model, mode="generate", gpu="l4", seq=199, new_tokens=4, batch=2)
    assert "eager, on a fixed batch" in speed.assumptions[-1]
    serving = json.loads(cli(*shlex.split(speed.serve_command)[1:], "--json").stdout)
    assert (serving["concurrency"], serving["workload"]["seq"], serving["deployments"][0]["gpu"]) == (2, 199, "l4")
