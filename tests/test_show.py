"""`show` and `compare` on other tools' files. The expected figures are worked out from user_files.py."""

import csv
import json
from xml.etree import ElementTree

import pytest
from small_models import LLAMA, TINY_LLAMA, meta_blocks
from torch import nn
from user_files import BENCH_LOG, INFO, MANIFEST, MEMORY_LOG, MEMORY_MIB, TEXTS, THROUGHPUT, as_csv, figures

import dryfit
from dryfit._transform.cache_schemes import CACHE_SCHEMES

MIB = 2**20


@pytest.fixture
def files(tmp_path):
    for name, text in TEXTS.items():
        (tmp_path / name).write_text(text)
    return {name: tmp_path / name for name in TEXTS}


def test_an_info_file_gives_its_balance_and_its_noise(shown):
    parts = shown(TEXTS["info"])
    assert (parts.flops, parts.params, parts.seconds) == (800, 80, 0.01)
    assert parts.imbalance == pytest.approx({"flops": 2.5, "time": 1.6, "memory": 2.0})
    assert parts.times_are_noisy and "differ 4-fold" in parts.warnings[0]
    assert not shown(json.dumps(INFO | {"times": [0.002, 0.002, 0.0021, 0.009]})).times_are_noisy


def test_a_memory_log_gives_its_steps_peak_and_growth(shown):
    log = shown(MEMORY_LOG)
    assert (log.samples, log.samples_per_step, log.peak_allocated_bytes) == (50, 10, 318.625 * MIB)
    assert [step.growth_bytes for step in log.steps] == [None, 200 * MIB, 2 * MIB, 2 * MIB, 2 * MIB]
    assert log.growth_bytes_per_step == 2 * MIB and "keeps growing" in log.warnings[0]
    two_steps = shown("\n".join(map(str, MEMORY_MIB[:18])))
    assert ([step.samples for step in two_steps.steps], two_steps.growth_bytes_per_step) == ([10, 8], None)
    assert two_steps.warnings == []  # the first step's growth is no leak


def test_a_line_for_each_step_needs_the_users_word(shown):
    text = "\n".join(str(500.5 + 3 * step) for step in range(12))
    assert shown(text).steps == [] and "--samples-per-step" in shown(text).warnings[0]
    for spelled in (text, text.replace(".", ",")):  # whose whole parts rise as a column of counts would
        assert shown(spelled, samples_per_step=1).growth_bytes_per_step == 3 * MIB


@pytest.mark.parametrize("mode", ["train", "infer"])
@pytest.mark.parametrize("steps", [1, 2, 3, 6])
def test_steps_are_told_from_a_models_repeated_blocks(config_file, tmp_path, mode, steps):
    model = config_file(LLAMA | {"num_hidden_layers": 12})
    predicted = dryfit.memory(model, mode=mode, seq=64, steps=steps, mib_csv=tmp_path / "log.csv")
    log = dryfit.show(tmp_path / "log.csv")
    first_step = sum(point.event == "module" and point.step == 1 for point in predicted.timeline)
    assert log.samples_per_step == (first_step if steps > 1 else None)
    assert log.growth_bytes_per_step == (0 if steps > 2 else None)
    for pair in ((predicted, log), (log, predicted)):
        assert [row.ratio for row in dryfit.compare(*pair, output=tmp_path / "both.svg").rows] == [1]


def test_a_benchmark_log_keeps_runs_of_one_command_apart(shown):
    log = shown(BENCH_LOG)
    forward = [run for run in log.runs if run.phase == "forward"]
    assert [(run.run, run.samples_per_second, run.setup_seconds, run.null_fraction) for run in forward] == [
        (1, 400, 6.5, None),
        (2, 500, 7.25, None),
        (3, 2000, 9.5, 0.75),
    ]
    assert [run.microseconds_per_sample for run in log.runs if run.phase == "forward+backward"] == [8000, 10000, 4000]
    assert log.title == "Encoder benchmark (on GPU)" and "Runs 1 and 2 have the same command" in log.warnings[0]


def test_a_benchmark_log_that_contradicts_itself_or_ends_early_says_so(shown):
    wrong = shown(BENCH_LOG.replace("400.0 samples/s", "800.0 samples/s"))
    assert wrong.runs[0].samples_per_second == 400 and "Line 6 says 800.0" in wrong.warnings[0]
    assert any(
        "Run 3 has no timing" in warning for warning in shown(BENCH_LOG[: BENCH_LOG.rindex("--- 1000")]).warnings
    )


def test_the_log_that_bench_writes_reads_back_and_compares_with_its_result(tmp_path):
    bench = dryfit.bench(nn.Linear(2, 2), input="2", batch=[1, 2], time_budget=1e-3, log=tmp_path / "bench.log")
    log = dryfit.show(tmp_path / "bench.log")
    assert [run.samples_per_second for run in log.runs] == [run.samples_per_second for run in bench.runs]
    assert [row.ratio for row in dryfit.compare(bench, log).rows] == pytest.approx([1] * 4)


def test_a_manifest_needs_no_shards(shown):
    summary = shown(TEXTS["manifest"])
    assert (summary.quant, summary.params, summary.nbytes, summary.warnings) == ("q4f16_1", 32_320, 18_640, [])
    assert summary.bits_per_param == 8 * 18_640 / 32_320
    overlapping = TEXTS["manifest"].replace('"byteOffset": 18000', '"byteOffset": 17000')
    assert "overlaps" in shown(overlapping).warnings[0]


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("quant", CACHE_SCHEMES)
@pytest.mark.parametrize("model", ["gpt2", "llama-3-8b"])
def test_the_scheme_and_the_parameters_are_told_from_shapes_alone(shown, tmp_path, model, quant, legacy):
    plan = dryfit.weights.plan(model, quant=quant, legacy=legacy, manifest=tmp_path / "planned.json")
    summary = shown(json.dumps({"records": json.loads((tmp_path / "planned.json").read_text())["records"]}))
    assert (summary.quant, summary.legacy, summary.nbytes) == (quant, legacy, plan.nbytes)
    assert (summary.bits_per_param_if_tied if model == "gpt2" else summary.bits_per_param) == plan.bits_per_param


def test_a_folder_or_a_chat_config_stands_for_its_manifest(tmp_path):
    (tmp_path / "mlc-chat-config.json").write_text('{"conv_template": "LM", "quantization": "q3f16_1"}')
    with pytest.raises(dryfit.DryfitError, match="has no tensor-cache"):
        dryfit.show(tmp_path / "mlc-chat-config.json")
    (tmp_path / "ndarray-cache.json").write_text(json.dumps(MANIFEST))
    assert dryfit.show(tmp_path) == dryfit.show(tmp_path / "mlc-chat-config.json")
    assert "says q3f16_1, but its tensors are in q4f16_1" in dryfit.show(tmp_path).warnings[0]


def test_tables_give_what_rank_and_hardware_give(files):
    assert dryfit.show(files["throughput"]) == dryfit.rank(table=files["throughput-json"])
    assert {card.id: card.usd_per_gpu_hour for card in dryfit.show(files["prices"]).gpus} == {
        "h100-sxm": 2.3,
        "l4": 0.55,
    }
    assert [(card.id, card.fp16_tflops) for card in dryfit.show(files["cards"]).gpus] == [("mine", 70.5)]


def test_a_trace_shows_as_its_profile_and_a_config_is_sent_on(config_file, tmp_path):
    trace = dryfit.trace(meta_blocks(), input="256", output=tmp_path / "saved")
    assert dryfit.show(tmp_path / "saved") == dryfit.profile(trace)
    with pytest.raises(dryfit.DryfitError, match="dryfit profile"):
        dryfit.show(config_file(TINY_LLAMA))


@pytest.mark.parametrize("name", TEXTS)
def test_each_file_prints_converts_and_equals_itself(cli, files, tmp_path, name):
    for suffix in ("json", "csv", "md", "html", "svg"):
        run = cli("show", files[name], "-o", tmp_path / f"out.{suffix}")
        assert run.exit_code == 0 and len(run.stdout.splitlines()) > 3
    assert dryfit.show(tmp_path / "out.json") == dryfit.show(files[name])
    assert len({len(row) for row in csv.reader((tmp_path / "out.csv").open())}) == 1
    assert ElementTree.parse(tmp_path / "out.svg").getroot().tag.endswith("svg")
    if name != "cards":  # which have no prices to compare
        comparison = dryfit.compare(files[name], tmp_path / "out.json", fail_over=0)
        assert {row.ratio for row in comparison.rows} == {1} and comparison.failed is False


@pytest.mark.parametrize("name", ["memory", "throughput"])
def test_a_conversion_to_csv_reads_back(files, tmp_path, name):
    assert figures(dryfit.show(files[name], output=tmp_path / "out.csv")) == figures(dryfit.show(tmp_path / "out.csv"))


def test_several_files_make_one_result_one_page_and_one_picture(cli, files, tmp_path):
    paths = [files[name] for name in ("info", "memory", "bench")]
    for suffix in ("json", "csv", "html", "svg"):
        run = cli("show", *paths, "-o", tmp_path / f"all.{suffix}")
    assert all(f"{path}: " in run.stdout for path in paths)
    assert [file.result for file in dryfit.show(tmp_path / "all.json").files] == list(map(dryfit.show, paths))
    assert (tmp_path / "all.svg").read_text().count('id="axes_') == 3
    assert (tmp_path / "all.html").read_text().count("<svg") == 2 * 3  # each is drawn for a phone too
    assert {row["file"] for row in csv.DictReader((tmp_path / "all.csv").open())} == set(map(str, paths))


def test_compare_finds_what_got_worse_in_each_kind(cli, shown, files, tmp_path):
    def ratios(name, changed):
        return {row.name: row.ratio for row in dryfit.compare(files[name], shown(changed)).rows if row.ratio != 1}

    slower = BENCH_LOG.replace("in 0.5 seconds (2000.0", "in 1.0 seconds (1000.0")
    assert list(ratios("bench", slower).values()) == [2]
    assert ratios("memory", "\n".join(str(2 * mib) for mib in MEMORY_MIB)) == {"highest sample": 2, "growth a step": 2}
    assert ratios("throughput", as_csv([THROUGHPUT[0] | {"beta": 10}, THROUGHPUT[1]])) == {"beta on Card, a sample": 4}
    assert ratios("info", json.dumps(INFO | {"params": [80, 10, 10, 20]})) == {
        "largest stage's parameters": 2,
        "all stages' parameters": 1.5,
    }
    (tmp_path / "slower").write_text(slower)
    assert cli("compare", files["bench"], tmp_path / "slower", "--fail-over", 5).exit_code == 1
    assert "Cannot compare bench-log with memory-log" in cli("compare", files["bench"], files["memory"]).stderr


def test_a_prediction_meets_a_log_and_a_plan_meets_a_manifest(files, tmp_path):
    speed = dryfit.speed(meta_blocks(), input="256", mode="infer", gpu="l4")
    rows = dryfit.compare(speed, files["bench"]).rows
    assert [row.ratio for row in rows] == pytest.approx([speed.samples_per_second / rate for rate in (400, 500, 2000)])
    plan = dryfit.weights.plan("gpt2", quant="q4f16_1", manifest=tmp_path / "planned.json")
    assert [row.ratio for row in dryfit.compare(plan, tmp_path / "planned.json").rows] == pytest.approx([1] * 5)
