"""Recorded memory, comparisons and calibration."""

import json
import warnings

import pytest
import torch
from small_models import LLAMA, blocks, linear, meta_blocks
from torch import nn

import dryfit
from dryfit._commands.calibrate import calibrator as calibrate
from dryfit._commands.calibrate import probes
from dryfit._commands.memory import meters
from dryfit._commands.memory.growth import growth_per_step
from dryfit._ir.work import work_of

WORKSPACES = 2 * 8_519_680
WEIGHT = 4 * 256 * 256


def test_a_measured_timeline_has_the_predicted_points_and_nearly_their_bytes(tmp_path):
    result = dryfit.memory(
        blocks(3, 256), input="256", batch=512, measure=True, device="cpu", output=tmp_path / "m.svg"
    )
    predicted, measured = (
        [point for point in timeline if point.event == "module"]
        for timeline in (result.timeline, result.measured.timeline)
    )
    assert [(p.step, p.phase, p.module) for p in predicted] == [(m.step, m.phase, m.module) for m in measured]
    for ours, real in zip(predicted, measured, strict=True):
        if ours.phase == "forward":
            assert ours.allocated_bytes - ours.contents.temporaries == pytest.approx(real.allocated_bytes, rel=0.1)
    assert result.peak_allocated_bytes - WORKSPACES == pytest.approx(result.measured.peak_allocated_bytes, rel=0.03)
    assert (result.basis["measured"], result.measured.steps) == ("measured", 2)
    assert "measured" in (tmp_path / "m.svg").read_text()


def test_a_measured_llama_is_near_its_prediction(config_file):
    result = dryfit.memory(config_file(LLAMA), seq=128, batch=4, attention="eager", measure=True, device="cpu")
    assert result.peak_allocated_bytes - WORKSPACES == pytest.approx(result.measured.peak_allocated_bytes, rel=0.05)


def train(steps, keep=lambda output: None, accumulate=1):
    model, inputs = nn.Sequential(linear(256, 256), nn.Tanh(), linear(256, 256)), torch.ones(64, 256)
    optimizer = torch.optim.SGD(model.parameters(), 0.0, momentum=0.9)
    with dryfit.record_memory(model) as recorder:
        for _ in range(steps):
            for _ in range(accumulate):
                output = model(inputs)
                output.sum().backward()
            keep(output)
            optimizer.step()
            optimizer.zero_grad()
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    return recorder.result


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_sound_loop_is_recorded_step_by_step_with_no_warning(accumulate):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = train(6, accumulate=accumulate)
    assert result.step_end_bytes == [2 * 3 * WEIGHT + 2 * 4 * 64 * 256] * 6  # weights, gradients, momentum; in and out
    assert {sample.phase for sample in result.timeline if sample.step == 6} == {"forward", "backward", "optimizer"}
    assert max(sample.allocated_bytes for sample in result.timeline) == result.peak_allocated_bytes


def test_a_loop_that_keeps_its_outputs_is_warned_of():
    with pytest.warns(RuntimeWarning, match="grows by 64.0 KiB with each step"):
        assert train(6, [].append).growth_bytes_per_step == 4 * 64 * 256


def test_an_inference_loop_has_a_step_for_each_call_and_an_error_keeps_the_record():
    model, kept = linear(256, 256), []
    with pytest.warns(RuntimeWarning), pytest.raises(MemoryError), dryfit.record_memory(model) as recorder:
        kept.extend(model(torch.ones(8, 256)).detach() for _ in range(7))
        raise MemoryError
    assert (recorder.result.steps, recorder.result.growth_bytes_per_step) == (6, 4 * 8 * 256)


def test_a_leak_in_inference_shows_although_the_last_step_has_no_next_input():
    model, kept = linear(256, 4), []
    with pytest.warns(RuntimeWarning), dryfit.record_memory(model) as recorder, torch.no_grad():
        for _ in range(12):
            kept.append(model(torch.ones(64, 256)))
    assert (recorder.result.steps, recorder.result.growth_bytes_per_step) == (12, 4 * 64 * 4)


@pytest.mark.parametrize(
    ("ends", "growth"),
    [
        ([1, 9, 9, 9, 9, 9], 0),
        ([1, 2, 3, 4, 5, 5, 5, 5, 5, 5], 0),
        ([5, 9, 4, 8, 6, 9, 3, 7, 5, 8, 4, 9], 0),
        ([1, 50, 60], 0),
        ([1, 50, 60, 70, 80], 10),
        ([1, 50, 60, 70, 80, 90, 100, 100], 8),
        ([1, *(50 + 30 * (step // 3) for step in range(10))], 10),
        ([10 * step + 15 * (step % 2) for step in range(42)], 10),
    ],
)
def test_only_lasting_growth_counts(ends, growth):
    assert growth_per_step(ends) == growth


def test_the_cuda_meter_reads_the_allocators_statistics(monkeypatch):
    figures = {
        "allocated_bytes": {"all": {"current": 1, "peak": 2}},
        "reserved_bytes": {"all": {"current": 3, "peak": 4}},
    }
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda _: figures)
    meter = meters.meter_for(torch.device("cuda"), [])
    assert (meter.now(), meter.peaks()) == ((1, 3), (2, 4))


@pytest.fixture(scope="module")
def bench():
    return dryfit.bench(
        blocks(1, 8), input="8", batch=2, phase="forward,step", time_budget=1e-3, device="cpu"
    ).to_dict()


def saved(path, bench, seconds, **changes):
    runs = [run | {"seconds": seconds} | changes.pop("run", {}) for run in bench["runs"]]
    path.write_text(json.dumps(bench | {"runs": runs} | changes))
    return path


QUIET, NOISY = [0.99, 0.995, 1, 1.005, 1.01], [0.7, 0.85, 1, 1.15, 1.3]


@pytest.mark.parametrize(
    ("timings", "factor", "status"),
    [(QUIET, 1.08, 1), (QUIET, 1.04, 0), (QUIET, 0.5, 0), (NOISY, 1.08, 0), (NOISY, 1.5, 1)],
)
def test_only_a_regression_beyond_the_noise_fails(cli, tmp_path, bench, timings, factor, status):
    a, b = saved(tmp_path / "a.json", bench, timings), saved(tmp_path / "b.json", bench, [factor * s for s in timings])
    result = cli("compare", a, b, "--fail-over", 5, "--json", "-o", tmp_path / "c.svg")
    row = json.loads(result.stdout)["rows"][0]
    assert (result.exit_code, row["ratio"]) == (status, pytest.approx(factor))
    assert row["ratio_low"] < factor < row["ratio_high"]
    assert cli("compare", a, b).exit_code == 0


def test_another_machine_is_warned_of_and_a_row_that_ran_out_of_memory_fails(tmp_path, bench):
    machine = bench["machine"] | {"name": "Other CPU"}
    b = saved(tmp_path / "b.json", bench, QUIET, machine=machine, run={"seconds": [], "status": "out of memory"})
    result = dryfit.compare(saved(tmp_path / "a.json", bench, QUIET), b, fail_over=50)
    assert "Other CPU" in result.warnings[0]
    assert (result.failed, [row.is_regression for row in result.rows]) == (True, [True, False])


def test_a_prediction_meets_the_measurement_of_the_same_step(tmp_path, bench):
    speed = dryfit.speed(blocks(1, 8), input="8", batch=2, gpu="l4")
    measured = saved(tmp_path / "b.json", bench, [2 * speed.step_seconds] * 3)
    forth, back = dryfit.compare(speed, measured), dryfit.compare(measured, speed)
    assert [(row.name[:4], row.ratio) for row in forth.rows + back.rows] == [("step", 2), ("step", 0.5)]
    assert forth.rows[0].ratio_high == pytest.approx(2 * speed.step_seconds / speed.step_seconds_low)
    assert "machines differ" in forth.warnings[0]
    with pytest.raises(dryfit.DryfitError, match="--batch 4"):
        dryfit.compare(dryfit.speed(blocks(1, 8), input="8", batch=4, gpu="l4"), measured)


def test_predictions_of_each_kind_compare_through_their_files(tmp_path):
    commands = [(dryfit.profile, {}), (dryfit.memory, {}), (dryfit.split, {"parts": 2})]
    for command, options in [
        *commands,
        (dryfit.speed, {"gpu": "l4"}),
        (dryfit.plan, {"gpu": "l4", "gpus": 1}),
        (dryfit.rank, {"gpu": "l4"}),
    ]:
        for name, count in (("a", 2), ("b", 4)):
            command(meta_blocks(count, 1024), input="1024", output=tmp_path / f"{name}.json", **options)
        result = dryfit.compare(tmp_path / "a.json", tmp_path / "b.json", fail_over=10, output=tmp_path / "c.svg")
        assert result.failed and all(1.2 < row.ratio <= 2.05 for row in result.rows), command


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "not valid JSON"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "Upgrade dryfit"),
        (lambda text: text.replace('"runs"', '"rows"'), "is damaged"),
        (lambda text: '{"model_type": "gpt2"}', "a model's config"),
        (lambda text: dryfit.profile(linear(2, 2), input="2").to_json(), "Cannot compare bench with profile"),
    ],
)
def test_what_cannot_be_compared_is_named(tmp_path, bench, change, message):
    a = saved(tmp_path / "a.json", bench, QUIET)
    (tmp_path / "b.json").write_text(change(a.read_text()))
    with pytest.raises(dryfit.DryfitError, match=message):
        dryfit.compare(a, tmp_path / "b.json")


@pytest.fixture(scope="module")
def calibration(tmp_path_factory):
    """The whole suite, at a small size."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        patch.setattr(calibrate, "probe_specs", lambda *_: probes.probe_specs(4e7, 6e5))
        patch.setattr(calibrate, "_MIN_ELEMENTS", 1e5)
        patch.setattr(calibrate, "_PROBE_SECONDS", 1e-4)
        yield dryfit.calibrate(device="cpu", rounds=1)


def test_the_saved_calibration_is_the_card_local(calibration):
    model, options = meta_blocks(), {"input": "256", "batch": 64, "gpu": "local"}
    speed = dryfit.speed(model, **options)
    assert calibration.date[:10] in " ".join(speed.assumptions)
    assert dryfit.split(model, parts=1, mode="train", **options).step_seconds == pytest.approx(speed.step_seconds)
    assert dryfit.memory(model, **options).breakdown.context == 0
    (plan,) = dryfit.plan(model, samples=1e6, global_batch=64, **options).plans
    assert plan.hours == pytest.approx(1e6 / speed.samples_per_second / 3600)
    assert "local" in [card.id for card in dryfit.hardware().gpus]


def test_predictions_follow_the_probes_of_a_made_up_machine(calibration, tmp_path):
    """One that multiplies at 3 GFLOP/s whatever the shape, and on which all else is free."""

    def timed(probe):
        return probe.to_dict() | {"seconds": sum(work_of(kernel).flops for kernel in probe.kernels) / 3e9 or 1e-9}

    changes = {"probes": list(map(timed, calibration.probes)), "host_op_seconds": 0}
    (tmp_path / "other.json").write_text(json.dumps(calibration.to_dict() | changes))
    for model, shape in (
        (meta_blocks(3, 128), "128"),
        (nn.Sequential(nn.Conv2d(32, 32, 3), nn.Conv2d(32, 64, 1)), "32x20x20"),
    ):
        counted = dryfit.profile(model, input=shape, batch=64 if shape == "128" else 2, mode="train")
        speed = dryfit.speed(
            model, input=shape, batch=counted.workload.batch, gpu="local", hardware=tmp_path / "other.json"
        )
        assert speed.step_seconds == pytest.approx((counted.forward_flops + counted.backward_flops) / 3e9, rel=0.2)


def test_an_uncalibrated_machine_says_what_to_do(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    with pytest.raises(dryfit.DryfitError, match="dryfit calibrate"):
        dryfit.speed("gpt2", gpu="local")
