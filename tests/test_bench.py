"""Nothing here is timed: the models move a clock that the tests own."""

import copy
import json
import random
import re
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from small_models import GPT2, Net, linear
from torch import nn

import dryfit
from dryfit._capture import torch_private
from dryfit._capture.sources.uniskip import UniSkip
from dryfit._commands.bench import null_steps
from dryfit._commands.bench.sentence_lengths import sentence_lengths
from dryfit._runtime.noise import is_stable, median_interval, noise_in
from dryfit._runtime.sweep import Sweep, Timer


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def bench_by(clock, *args, **options):
    with mock.patch("dryfit._commands.bench.api.perf_counter", clock):
        return dryfit.bench(*args, **options)


def costing(clock, forward_seconds, backward_seconds=0.0):
    """A linear layer that takes these seconds for each sample, when it is run for real."""

    def spend(seconds):
        clock.now += seconds

    def forward(net, x):
        y = net.layer(x)
        if not x.is_meta:
            spend(len(x) * (forward_seconds(len(x)) if callable(forward_seconds) else forward_seconds))
            if y.requires_grad:
                y.register_hook(lambda _: spend(len(x) * backward_seconds))
        return y

    return Net(forward, layer=linear(4, 4))


def test_rates_follow_from_the_timings_and_set_up_stands_apart():
    clock, first = Clock(), iter([7.0])
    model = costing(clock, lambda _: next(first, 0.01), 0.02)
    result = bench_by(clock, model, input="4", batch=[2, 8], device="cpu")
    rows = [(run.batch, run.phase, run.samples_per_second, run.microseconds_per_sample) for run in result.runs]
    expected = [("forward", 100, 1e4), ("forward+backward", 100 / 3, 3e4)]
    assert rows == [(batch, phase, pytest.approx(a), pytest.approx(b)) for batch in (2, 8) for phase, a, b in expected]
    assert result.runs[0].setup_seconds == pytest.approx(14)
    assert result.runs[0].seconds == pytest.approx([0.02] * len(result.runs[0].seconds))
    assert all(run.is_stable for run in result.runs) and not result.warnings
    assert result.machine.versions["torch"] == torch.__version__


def test_a_step_has_all_its_micro_batches_and_the_callers_model_is_left_alone():
    clock = Clock()
    model = nn.Sequential(costing(clock, 0.01), nn.BatchNorm1d(4)).eval()
    before, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    (run,) = bench_by(clock, model, input="4", batch=2, accumulate=3, phase="step", optimizer="adam").runs
    assert (run.samples, run.median_seconds) == (6, pytest.approx(0.06))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not model.training and all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(stream, torch.get_rng_state())


def test_each_precision_runs_in_its_own_dtype():
    seen = set()

    def forward(net, x):
        y = net.layer(x)
        seen.update([] if x.is_meta else [(net.layer.weight.dtype, y.dtype)])
        return y

    dryfit.bench(
        Net(forward, layer=linear(4, 4)), input="4", precision="fp32,amp-bf16,bf16", time_budget=1e-3, device="cpu"
    )
    assert seen == {(torch.float32, torch.float32), (torch.float32, torch.bfloat16), (torch.bfloat16, torch.bfloat16)}


def test_every_row_of_a_long_compiled_sweep_is_compiled(monkeypatch):
    compile_for_real, graphs = torch.compile, []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda model, **options: compile_for_real(model, backend=backend, **options))
    dryfit.bench(
        nn.Sequential(linear(4, 4)), input="4", batch=range(1, 12), mode="infer", compile=True, time_budget=1e-3
    )
    assert len(graphs) == 11


def swept(*costs, budget_seconds=5):
    clock = Clock()

    def timer(cost):
        def work():
            clock.now += cost(clock.now)

        return Timer(lambda: lambda: nullcontext(work))

    timers = list(map(timer, costs))
    Sweep(clock, budget_seconds).run(timers)
    return timers


def test_drift_hits_interleaved_rows_alike():
    first, second = swept(*[lambda now: 0.1 * (1 + now / 10)] * 2)
    assert max(first.seconds) > 1.5 * min(first.seconds)
    assert sorted(first.seconds)[len(first.seconds) // 2] == pytest.approx(
        sorted(second.seconds)[len(second.seconds) // 2], rel=0.04
    )
    assert "slower as it ran" in noise_in(first.seconds)


def test_it_stops_when_the_median_is_stable_or_the_budget_ends():
    chance = random.Random(0)
    (quiet,), (noisy,), (slow,) = (
        swept(cost) for cost in (lambda _: 0.1, lambda _: chance.uniform(0.06, 0.14), lambda _: 60)
    )
    assert len(quiet.seconds) == 8
    assert 5 <= sum(noisy.seconds) < 5.2 and not is_stable(noisy.seconds) and "is noisy" in noise_in(noisy.seconds)
    assert len(slow.seconds) == 3 and "only 3 timings" in noise_in(slow.seconds)


@pytest.mark.parametrize("count", [8, 20, 101])
def test_the_medians_interval_holds_the_true_median(count):
    chance = random.Random(count)
    intervals = [median_interval([chance.lognormvariate(0, 1) for _ in range(count)]) for _ in range(1000)]
    assert 0.93 <= sum(low <= 1 <= high for low, high in intervals) / 1000 <= 0.998


def test_running_out_of_memory_marks_its_row_and_the_sweep_goes_on():
    def cost(batch):
        if batch == 4:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return 0.01

    clock = Clock()
    result = bench_by(clock, costing(clock, cost), input="1000000x4", batch="4,16000000,1", phase="forward")
    assert [(run.status, run.samples_per_second is None) for run in result.runs] == [
        *[("out of memory", True)] * 2,  # the second is never tried, since the system would kill the process
        ("done", False),
    ]


def test_an_interrupted_sweep_keeps_its_rows(tmp_path):
    clock, chance = Clock(), random.Random(0)

    def cost(_):
        if clock.now > 14:
            raise KeyboardInterrupt
        return chance.uniform(0.02, 0.06)

    options = {"input": "4", "batch": "1,40", "phase": "forward", "time_budget": 2}
    bench_by(clock, costing(clock, cost), output=tmp_path / "b.json", **options)
    clock.now = 14 - 9.5
    bench_by(clock, costing(clock, cost), output=tmp_path / "b.json", **options)
    saved = json.loads((tmp_path / "b.json").read_text())
    assert saved["interrupted"] and "interrupted" in saved["warnings"][0]
    assert [run["status"] for run in saved["runs"]] == ["interrupted", "done"]
    assert all(run["seconds"] for run in saved["runs"])


def test_layers_get_their_own_forward_and_backward():
    clock = Clock()
    model = nn.Sequential(costing(clock, 0.01, 0.05), nn.ReLU(inplace=False), nn.Sequential(costing(clock, 0.03, 0.02)))
    forward, both = bench_by(clock, model, input="4", layers=True).runs
    times = {layer.name: (layer.forward_seconds, layer.backward_seconds) for layer in both.layers}
    assert [times[name][0] for name in ("", "0", "1", "2", "2.0")] == pytest.approx([0.04, 0.01, 0, 0.03, 0.03])
    assert forward.layers[0].backward_seconds is None

    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x.clone()

        @staticmethod
        def backward(_, gradient):
            clock.now += 0.5
            return gradient

    model = nn.Sequential(linear(4, 4), nn.Sequential(Net(lambda _, x: Slow.apply(x))), nn.ReLU(inplace=True))
    (run,) = bench_by(clock, model, input="4", layers=True, phase="forward+backward").runs
    assert {layer.name: layer.backward_seconds for layer in run.layers} == {
        "": 0.5,
        "0": 0,
        "1": 0.5,
        "1.0": 0.5,
        "2": 0,
    }


def test_the_three_encoders_agree_on_each_sentences_last_real_state():
    encoder, lengths = UniSkip(50, 6, 5), [3, 7, 1, 7]
    words = null_steps.sentences(lengths, 7, 50)
    expected = torch.cat([encoder(row[None, :length]) for row, length in zip(words, lengths, strict=True)])
    for variant in null_steps.ENCODERS.values():
        torch.testing.assert_close(variant(encoder)(words), expected)


def test_lengths_have_the_share_of_null_steps_that_was_asked_for():
    assert set(sentence_lengths("fixed", 0.75, 32, 20)) == {5}
    for name, fraction in (("uniform", 0.5), ("uniform", 0.25), ("geometric", 0.75)):
        lengths = sentence_lengths(name, fraction, 32, 20)
        assert len(set(lengths)) > 5 and 1 - sum(lengths) / 640 == pytest.approx(fraction, abs=0.02)
    assert sorted(sentence_lengths("3-6", 0, 8, 20)) == [3, 3, 4, 4, 5, 5, 6, 6]
    assert sorted(sentence_lengths("2,9", 0, 4, 20)) == [2, 2, 9, 9]


def test_uniskips_experiment_and_its_log(cli, tmp_path):
    flags = "--seq 2 --variant padded,trimmed --null-fraction 0,0.5 --phase forward --time-budget 0.001 --json"
    result = json.loads(
        cli("bench", "uniskip", *flags.split(), "--log", tmp_path / "log", "-o", tmp_path / "b.svg").stdout
    )
    rows = [(run["variant"], run["null_fraction"]) for run in result["runs"]]
    assert rows == [("padded", 0), ("trimmed", 0), ("padded", 0.5), ("trimmed", 0.5)]
    log = (tmp_path / "log").read_text()
    assert (
        log.count("Setup : compile + forward/backward x 1\n--- ") == 4 and log.count("50% of the sequence is null") == 2
    )
    lines = re.findall(
        r"Forward:\n--- (\d+) samples in (\S+) seconds \((\S+) samples/s, (\S+) microsec/samples\) ---", log
    )
    for (samples, seconds, rate, microseconds), run in zip(lines, result["runs"], strict=True):
        assert int(samples) / float(seconds) == pytest.approx(float(rate)) == 1e6 / float(microseconds)
        assert float(rate) == run["samples_per_second"]


@pytest.mark.parametrize(
    "options", [{"mode": "generate", "new_tokens": 2}, {"lora": 2, "checkpointing": True, "phase": "step"}], ids=str
)
def test_transformers_workloads_run(config_file, options):
    (run,) = dryfit.bench(config_file(GPT2), seq=4, time_budget=1e-3, **options).runs
    assert (run.phase, run.status) == ("step", "done")


@pytest.mark.parametrize(("parallel", "samples"), [("ddp", 4), ("fsdp", 4), ("pipeline", 2)])
@pytest.mark.usefixtures("forked")
def test_it_runs_on_torch_distributed(config_file, monkeypatch, parallel, samples):
    if parallel == "pipeline" and not torch_private.pipelines_can_train():
        pytest.skip("training a pipeline needs torch 2.13")
    if parallel != "ddp":  # one start of new interpreters is enough
        forking = partial(torch.multiprocessing.start_processes, start_method="forkserver")
        monkeypatch.setattr("dryfit._commands.bench.launching.spawn", forking)
    options = {"gpus": 2, "parallel": parallel, "phase": "forward,forward+backward,step", "device": "cpu"}
    result = dryfit.bench(config_file(GPT2), seq=4, batch=2, time_budget=0.01, **options)
    assert [(run.status, run.samples) for run in result.runs] == [("done", samples)] * 3
    assert not result.interrupted


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("gpt2 --variant packed", "Use eager or compiled"),
        ("gpt2 --null-fraction 0.5", "apply to uniskip"),
        ("uniskip --null-fraction 1", "--null-fraction cannot be"),
        ("uniskip --lengths 5-99", "from 1 to --seq"),
        ("uniskip --batch 1,x", "--batch cannot be 'x'"),
        ("uniskip --device tpu", "no device 'tpu'"),
        ("uniskip --gpu l4", "Use --device"),
        ("uniskip --mode infer --phase forward+backward", "Only training"),
        ("uniskip --gpus 2 --parallel zero1", "ddp, fsdp or pipeline"),
        ("uniskip --quant int8 --mode infer", "no kernels"),
        ("uniskip --time-budget nan", "--time-budget cannot be"),
    ],
)
def test_bad_requests_are_refused(cli, flags, message):
    result = cli("bench", *flags.split())
    assert result.exit_code == 2
    assert message in " ".join(result.stderr.split())
