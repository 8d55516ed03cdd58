"""`correct`: what it fits from each kind of file, and what the corrections do to later predictions."""

import json
from itertools import product
from pathlib import Path

import pytest

import dryfit
from dryfit._commands.correct.evidence import Evidence, Pair
from dryfit._commands.correct.fitting import corrected_card, withheld_share
from dryfit._estimate.memory import footprint_of
from dryfit._estimate.replay import Replay
from dryfit._hardware.gpus import GIB, find_gpu
from dryfit._predict.predict import predict
from dryfit._predict.session import ModelSession
from dryfit._results.corrections import Correction, TimeFactors

STORED = Path(__file__).parent / "stored/v1"
TRACE, L4 = STORED / "trace.json", find_gpu("l4")
SMOKE = {
    "predicted": {"gpu": "l4", "step_seconds": 1.0, "peak_reserved_bytes": 18 * GIB},
    "measured": {"step_seconds": 1.5, "peak_reserved_bytes": 20 * GIB, "device": "NVIDIA L4"},
}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="file.json"):
        (tmp_path / name).write_text(json.dumps(content))
        return tmp_path / name

    return save


def stored(name, **changes):
    return json.loads((STORED / f"results/{name}.json").read_text()) | changes


def smoke(**measured):
    return SMOKE | {"measured": SMOKE["measured"] | measured}


def test_the_fit_finds_the_factors_that_made_the_runs_and_predicts_a_run_left_out():
    true = {"matmul": 1.4, "convolution": 0.8, "elementwise": 1.1, "communication": 1.0}

    def run(*seconds):
        by_kind = dict(zip(true, seconds, strict=True))
        pair = Pair(sum(seconds), sum(true[kind] * by_kind[kind] for kind in true))
        return Evidence("run", pair, by_kind, "bfloat16")

    runs = [run(8, 0, 2, 0), run(5, 0, 5, 0), run(0, 7, 3, 0), run(0, 9, 1, 0), run(1, 1, 8, 0), run(5, 0, 1, 4)] * 2
    factors = corrected_card(L4, runs).correction.time_factors
    left_out = 4 * factors.matmul_16_bit + 4 * factors.convolution_16_bit + 2 * factors.other_kernels
    assert left_out == pytest.approx(run(4, 4, 2, 0).seconds.measured, rel=0.02)
    assert (factors.matmul_16_bit, factors.convolution_16_bit) == pytest.approx((1.4, 0.8), rel=0.06)
    assert factors.host == 1 and 0.8 < factors.attention < 1.4


def test_a_step_that_waits_for_the_host_corrects_the_host_alone():
    waiting = Evidence("generation", Pair(1, 2), {"host": 0.6, "matmul": 0.4}, "bfloat16")
    factors = corrected_card(L4, [waiting]).correction.time_factors
    assert factors.host == pytest.approx(2, rel=0.03) and factors.matmul_16_bit == 1


def test_memory_is_withheld_for_the_worst_underestimate_and_never_added():
    def share(**figures):
        return withheld_share(L4, [Evidence("a", peak_bytes=Pair(20 * GIB, 10 * GIB)), Evidence("b", **figures)])

    assert share(capacity_bytes=Pair(20, 22)) == 0
    assert share(peak_bytes=Pair(9 * GIB, 10 * GIB), capacity_bytes=Pair(20, 19)) == pytest.approx(1 - 0.9 * 0.95)
    assert 0 < share(peak_bytes=Pair(0.1 * GIB, 0.2 * GIB)) < 0.02
    assert (1 - share(exhausting_bytes=18 * GIB)) * L4.usable_bytes < 18 * GIB


def test_a_smoke_run_corrects_that_card_only_on_request_and_each_result_says_so(cli, saved, tmp_path):
    path = tmp_path / "mine.json"
    assert cli("correct", saved(SMOKE), saved(SMOKE, "copy.json"), "-o", path).exit_code == 0
    (card,) = dryfit.show(path).cards
    assert card.correction.runs == 1 and card.correction.withheld_share == pytest.approx(0.1)
    assert 1.4 < card.correction.time_factors.matmul_fp32 < 1.5
    before, after = (dryfit.memory(TRACE, gpu="l4", hardware=hardware) for hardware in (None, path))
    assert after.capacity_bytes == pytest.approx(0.9 * before.capacity_bytes)
    assert after.peak_reserved_bytes == before.peak_reserved_bytes
    commands = [dryfit.memory, dryfit.speed, dryfit.profile, dryfit.rank, dryfit.plan]
    for result in (
        *(f(TRACE, gpu="l4", hardware=path) for f in commands),
        dryfit.split(TRACE, parts=2, gpu="l4", hardware=path),
    ):
        assert sum("corrected by 1 of your own runs" in note for note in result.assumptions) == 1, result.format
    for other in (before, dryfit.speed(TRACE, gpu="t4", hardware=path)):
        assert not any("corrected" in note for note in other.assumptions)


@pytest.fixture(scope="module")
def trace():
    session = ModelSession(TRACE, None, None, None, {"gpu": "l4"})
    return session.trace(session.workload)


def corrected(gpu, withheld_share=0.0, **factors):
    correction = Correction(runs=1, time_factors=TimeFactors(**factors), withheld_share=withheld_share)
    return gpu.model_copy(update={"correction": correction})


def test_doubling_every_factor_doubles_the_time_and_its_range(trace):
    doubled = corrected(L4, **dict.fromkeys(TimeFactors.model_fields, 2))
    before, after = (predict(trace, gpu).speed() for gpu in (L4, doubled))
    assert after.step_seconds == pytest.approx(2 * before.step_seconds)
    assert after.step_seconds_high == pytest.approx(2 * before.step_seconds_high) and after.warnings == before.warnings


def test_no_correction_makes_anything_fit(trace):
    verdicts = set()
    for usable_mib, share in product(range(520, 560, 4), (0, 0.1, 0.9)):
        gpu = L4.model_copy(update={"usable_gib": usable_mib / 1024})
        verdicts.add(tuple(predict(trace, each).footprint().fits for each in (gpu, corrected(gpu, share))))
    assert verdicts == {(False, False), (True, False), (True, True)}


def test_nor_does_an_allocator_that_packs_better_with_less_room(trace, monkeypatch):
    program = predict(trace, L4).fullest_program
    reserved = footprint_of(program, L4).peak_reserved_bytes
    gpu = L4.model_copy(update={"usable_gib": 0.5 + (reserved - 1024) / GIB})
    monkeypatch.setattr(Replay, "fits", lambda replay, _: replay.allocator.capacity_bytes < reserved - 1024)
    assert not footprint_of(program, gpu).fits and not footprint_of(program, corrected(gpu, 0.01)).fits


def test_a_validation_is_fitted_on_its_own_card_or_calibration(saved, tmp_path):
    on_gpu = stored(
        "validation", device="cuda", card=L4.model_dump(mode="json", exclude_defaults=True), calibration_date=None
    )
    (card,) = dryfit.correct(saved(on_gpu)).cards
    assert card.card["id"] == "l4" and [run.name for run in card.timed_runs] == ["decoder", "generation"]
    errors = [
        (run.predicted_seconds - run.measured_seconds, run.corrected_seconds - run.measured_seconds)
        for run in card.timed_runs
    ]
    assert sum(after**2 for _, after in errors) < sum(before**2 for before, _ in errors)
    on_cpu = saved(stored("validation", calibration_date=stored("calibration")["date"]))
    dryfit.correct(on_cpu, hardware=STORED / "results/calibration.json", output=tmp_path / "mine.json")
    speed = dryfit.speed(TRACE, gpu="local", hardware=tmp_path / "mine.json")
    assert "corrected" in speed.assumptions[0] and any("calibration of" in note for note in speed.assumptions)


def test_a_benchmarks_whole_steps_are_predicted_and_set_against_their_times(saved):
    bench = stored("bench")
    bench["machine"] |= {"device": "cuda", "name": "NVIDIA L4"}
    (card,) = dryfit.correct(saved(bench), model=TRACE).cards
    (run,) = card.timed_runs  # forward alone is left out
    assert run.measured_seconds == bench["runs"][1]["median_seconds"]
    assert run.predicted_seconds == pytest.approx(dryfit.speed(TRACE, gpu="l4", optimizer="none").step_seconds)
    for name in ("Sequential", "evil.py:build"):
        with pytest.raises(dryfit.DryfitError, match="Name it yourself"):
            dryfit.correct(saved(bench | {"workload": bench["workload"] | {"model": name}}))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (smoke(peak_reserved_bytes=None), "no GPU"),
        (smoke(device="Tesla T4"), "ran on t4"),
        (smoke(step_seconds=0), "greater than 0"),
        (smoke(step_seconds=100), "over 20 times"),
        (SMOKE | {"predicted": SMOKE["predicted"] | {"is_corrected": True}}, "corrected again"),
        (stored("validation", calibration_date="2020-01-01"), "dryfit calibrate"),
        (stored("validation", calibration_date=None), "dryfit calibrate"),
        (stored("bench"), "calibrate"),
        (stored("speed"), "no measured runs"),
        ([1], "no measured runs"),
    ],
)
def test_a_file_that_is_no_evidence_gets_one_line(cli, saved, content, words, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    run = cli("correct", saved(content))
    assert (run.exit_code, run.stderr.count("\n")) == (2, 1) and words in run.stderr


def test_a_plans_one_screen_says_that_it_is_corrected(cli, saved):
    hardware = saved(dryfit.correct(saved(SMOKE)).to_dict())
    assert "L4 is corrected by 1" in cli("plan", TRACE, "--gpu", "l4", "--gpus", "1", "--hardware", hardware).stdout


def test_corrections_of_another_release_say_so(saved):
    content = dryfit.correct(saved(SMOKE)).to_dict()
    assert "measure again" not in dryfit.speed(TRACE, gpu="l4", hardware=saved(content)).assumptions[0]
    content["cards"][0]["correction"]["dryfit_version"] = "0.0.1"
    assert "dryfit 0.0.1, so measure again" in dryfit.speed(TRACE, gpu="l4", hardware=saved(content)).assumptions[0]


def test_a_file_of_corrections_cannot_be_edited_into_adding_memory(saved):
    content = dryfit.correct(saved(SMOKE)).to_dict()
    content["cards"][0]["correction"]["withheld_share"] = -0.5
    with pytest.raises(dryfit.DryfitError, match="damaged"):
        dryfit.memory(TRACE, gpu="l4", hardware=saved(content))
