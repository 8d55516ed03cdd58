"""`validate`: real checks on the CPU, the CUDA branch on a fake card, and what happens when checks go wrong."""

import getpass
import json
import os
import signal
import socket
import time
import weakref
from contextlib import nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

import dryfit
from dryfit._capture.source import Example, Source
from dryfit._commands.validate import api, local_device, measuring, one_check, runner
from dryfit._commands.validate.anonymous import anonymous
from dryfit._commands.validate.isolation import Fault, run_apart
from dryfit._commands.validate.job import Claim, Finding, Job, Site, merged_finding, rank_label
from dryfit._commands.validate.models import llama
from dryfit._commands.validate.report import chance_of_misses, validation_of
from dryfit._commands.validate.sizing import comfortable_size, filling_size
from dryfit._commands.validate.suite import CHECKS, SUITE, CheckSpec, Size
from dryfit._containment.process import Ending
from dryfit._estimate.memory import Footprint
from dryfit._hardware.gpus import GIB, find_gpu
from dryfit._results.machine import Machine
from dryfit._runtime.real_model import materialized
from dryfit._workload.workload import Workload

CPU = Machine(device="cpu", name="Some CPU", threads=1, system="Linux x86_64", versions={"torch": "2.11"})
H100 = CPU.model_copy(update={"device": "cuda", "name": "NVIDIA H100 80GB HBM3"})


def site_on(machine, count=1, **fields):
    card = find_gpu("h100-sxm").model_dump(mode="json", exclude_defaults=True)
    card |= {"id": "local", "device": "cpu"} if machine is CPU else {}
    devices, free = [machine.device] * count, [GIB] * count
    return Site(
        machine=machine, devices=devices, free_bytes=free, shares_host_memory=machine is CPU, card=card, **fields
    )


def job_for(seconds=100, **fields):
    unset = dict.fromkeys(("device", "gpu", "hardware"))
    return Job(**unset | fields, names=[], deadline=time.monotonic() + seconds, debug=False)


def done(predicted, measured, figure="peak_reserved_bytes"):
    claim = Claim(predicted, 0.97 * predicted, 1.03 * predicted)
    return Finding(status="done", claims={figure: claim}, measured={figure: measured})


def reported(findings, site=None, interrupted=False):
    return validation_of(site or site_on(H100), findings, 1.0, interrupted=interrupted)


@pytest.fixture
def checked(tmp_path, monkeypatch):
    """Runs a check of a tiny decoder in this process, and returns its finding."""
    monkeypatch.setattr(one_check, "gc", SimpleNamespace(collect=int, freeze=int))

    def check(**options):
        size = Size(llama(64, 1, 512), {"batch": 4, "seq": 64})
        site_on(CPU).save(tmp_path)
        try:
            one_check.run_check(tmp_path, CheckSpec("tiny", {"precision": "fp32", **options}, (), size), 0)
        except SystemExit as exit:
            assert exit.code == 1
        return merged_finding(tmp_path, "tiny", 1)

    return check


@pytest.mark.parametrize("options", [{}, {"mode": "generate", "new_tokens": 2}])
def test_a_real_run_on_the_cpu_is_inside_the_claimed_range(checked, options):
    (check,) = reported({"tiny": checked(**options)}, site_on(CPU)).checks
    assert check.figure == "peak_allocated_bytes" and check.in_range
    assert check.measured > 4 * (2 * 512 * 64 + 4 * 64 * 64)  # the two tables and attention's weights
    assert check.error == pytest.approx(check.predicted / check.measured - 1)


def test_running_out_of_memory_keeps_the_prediction_and_is_called_a_false_fit(checked, monkeypatch):
    def exhaust(*_):
        raise torch.OutOfMemoryError(f"CUDA out of memory in {Path.home()}/x.py")

    monkeypatch.setattr(measuring.Passes, "step", exhaust)
    result = reported({"tiny": checked(), "other": done(100, 100)})
    assert [(run.status, run.is_false_fit) for run in result.runs] == [("out of memory", True), ("done", False)]
    assert result.warnings[0].startswith('A false "fits": tiny') and result.runs[0].predicted_peak_bytes > 0
    assert result.runs[0].reason == "OutOfMemoryError: CUDA out of memory in <path>"
    shared = reported({"tiny": Finding(status="out of memory", lost_room=True)})
    assert not shared.runs[0].is_false_fit and "another program" in shared.warnings[0]


def test_a_weight_that_is_replaced_in_a_real_run_is_freed():
    """FSDP replaces each weight by its shard. A copy that lived on put the whole model on every GPU."""
    source = Source(torch.nn.Linear(2, 2), lambda _: Example())
    with materialized(source, Workload(model=""), torch.device("cpu"), copies_weights=True):
        whole = weakref.ref(source.model.weight)
        source.model.weight = torch.nn.Parameter(torch.ones(1, 2))
        assert whole() is None
    assert source.model.weight.shape == (2, 2)


def test_the_script_is_measured_and_timed(monkeypatch):
    flags = ["--batch=1", "--seq=8", "--width=64", "--layers=1", "--vocabulary=100"]
    predicted = SimpleNamespace(flags=flags, claims={"step_seconds": Claim(1, 1, 1)})
    memory, timed = measuring.measure_script(predicted, torch.device("cpu"))
    weights = 4 * (2 * 100 * 64 + 12 * 64 * 64)
    assert 4 * weights < memory.figures["peak_allocated_bytes"] < 4.3 * weights  # with gradients and Adam's two
    assert len(timed.seconds) == 3 and timed.figures["step_seconds"] == sorted(timed.seconds)[1]


def _hang_with_a_child(path):
    if (child := os.fork()) != 0:
        path.write_text(str(child))
    time.sleep(60)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_crash_or_a_hang_ends_every_rank_and_their_children(tmp_path):
    assert run_apart([int, int], 60, "fork") is None
    fault = run_apart([partial(time.sleep, 60), lambda: os.kill(os.getpid(), signal.SIGKILL)], 60, "fork")
    assert (fault.timed_out, fault.rank) == (False, 1) and "killed" in fault.reason
    assert run_apart([partial(_hang_with_a_child, tmp_path / "pid")], 0.5, "fork").timed_out
    for child in (int(path.read_text()) for path in tmp_path.iterdir()):
        for _ in range(1000):
            try:
                if psutil.Process(child).status() == psutil.STATUS_ZOMBIE:
                    break
            except psutil.NoSuchProcess:
                break
            time.sleep(0.01)
        else:
            pytest.fail("A check's own child outlived it")


def test_each_check_ends_by_itself_and_the_rest_are_listed_with_reasons(tmp_path, monkeypatch):
    job, site, limits = job_for(100), site_on(H100), []
    monkeypatch.setattr(runner.importlib.util, "find_spec", lambda name: None)

    def apart(tasks, limit):
        name = tasks[0].args[1].name
        limits.append(limit)
        if name == "cnn":  # it has measured memory, and hangs as it is timed
            done(100, 101).model_copy(update={"status": "interrupted"}).save(tmp_path, rank_label(name, 0))
            return Fault(True, "It was stopped")
        if name == "vit":
            return Fault(False, "It crashed")
        done(100, 100).save(tmp_path, rank_label(name, 0))
        job.deadline -= 50
        return None

    names = ["decoder", "cnn", "vit", "lora", "experts", "script", "ddp"]
    runner.run_checks(tmp_path, job, site, [CHECKS[name] for name in names], apart)
    result = reported({name: merged_finding(tmp_path, name, CHECKS[name].ranks) for name in names})
    assert [run.status for run in result.runs] == ["done", "timed out", "failed", "done"]
    assert [check.name for check in result.checks] == ["decoder", "cnn", "experts"]
    reasons = {check.name: check.reason for check in result.skipped}
    assert "peft" in reasons["lora"] and "--time-budget" in reasons["script"] and "2 GPUs" in reasons["ddp"]
    assert limits[0] < 100 and max(limits[1:]) <= 50


def test_ranks_give_their_worst_figures_and_the_first_cause(tmp_path):
    for rank, (peak, capacity) in enumerate([(5, 9), (6, 8)]):
        measured = {"peak_reserved_bytes": peak, "capacity_bytes": capacity}
        Finding(status=("failed", "out of memory")[rank], measured=measured).save(tmp_path, rank_label("ddp", rank))
    found = merged_finding(tmp_path, "ddp", 2)
    assert (found.status, found.measured) == ("out of memory", {"peak_reserved_bytes": 6, "capacity_bytes": 8})


def test_ctrl_c_keeps_the_results_so_far_and_the_checks_see_torchs_defaults(cli, tmp_path, monkeypatch):
    def interrupted(command, environment, *_):
        assert "PYTORCH_ALLOC_CONF" not in environment and environment["HF_HUB_OFFLINE"] == "1"
        site_on(H100).save(folder := Path(command[-1]))
        done(100, 110).save(folder, rank_label("decoder", 0))
        Finding().save(folder, rank_label("cnn", 0))
        raise KeyboardInterrupt

    monkeypatch.setattr(api, "run_to_end", interrupted)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    run = cli("validate", "--only", "vit,CNN, decoder", "-o", tmp_path / "saved.json")
    assert run.exit_code == 130 and "UNDERESTIMATED in 1 check" in run.stdout and "PYTORCH_ALLOC_CONF" in run.stdout
    saved = dryfit.show(tmp_path / "saved.json")
    assert [run.status for run in saved.runs] == ["done", "interrupted"] and saved.skipped[0].name == "vit"
    assert saved.interrupted and saved.checks[0].error == pytest.approx(-1 / 11)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--only", "vitt"], "Did you mean vit"),
        (["--only", ""], "no check"),
        (["--gpu", "h1000"], "no GPU"),
        (["--time-budget", "0"], "--time-budget"),
        (["-o", "x.txt"], "format"),
        ([], "ended early, with status 1"),
    ],
)
def test_bad_input_and_a_runner_that_cannot_start_get_one_line(cli, monkeypatch, arguments, words):
    monkeypatch.setattr(api, "run_to_end", lambda *_: Ending(1, timed_out=False))
    run = cli("validate", *arguments)
    assert (run.exit_code, run.stderr.count("\n")) == (2, 1) and words in run.stderr


@pytest.mark.parametrize(
    ("figure", "measured", "in_range", "is_risky", "words"),
    [
        ("peak_reserved_bytes", 102, True, False, None),
        ("peak_reserved_bytes", 104, False, True, "underestimated"),
        ("peak_allocated_bytes", 96, False, False, "safe side"),
        ("capacity_bytes", 96, False, True, "underestimated"),
        ("capacity_bytes", 104, False, False, "safe side"),
        ("step_seconds", 104, False, False, "1 of 1 checks, which chance can explain"),
    ],
)
def test_an_error_outside_the_range_is_said_with_its_side(figure, measured, in_range, is_risky, words):
    result = reported({"one": done(100, measured, figure)})
    assert (result.checks[0].in_range, result.checks[0].risks_false_fit) == (in_range, is_risky)
    assert words in result.warnings[0] if words else result.warnings == []


def test_the_chance_of_missed_ranges_is_that_of_all_outcomes():
    outcomes = list(product(range(5), repeat=4))  # in which a 0 is a miss
    for misses in range(5):
        assert chance_of_misses(misses, 4) == pytest.approx(sum(o.count(0) >= misses for o in outcomes) / 5**4)
    assert "too many for chance" in reported({name: done(1, 2, "step_seconds") for name in "abc"}).warnings[0]


def test_nothing_personal_is_left_in_a_message_or_a_card(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu-7.lab.example")
    monkeypatch.setenv("HOME", "/Users/Ada Lovelace")
    private = [
        "/Users/Ada Lovelace/secret/x.py:3",
        "'/mnt/my secret/x'",
        "File=/opt/secret",
        r"C:\Users\secret\x",
        "../secret",
        "lib/secret/x.so",
        "file:///secret",
        "secret@lab.example",
        "10.1.2.3:29500",
        "[fe80::1c2:3]:80",
        "GPU-7777aaaa-1111-2222-3333-444455556666",
        "torchinductor_ada gpu-7.lab.example gpu-7:12",
    ]
    cleaned = anonymous(" and ".join(private))
    assert [
        word for word in ("secret", "ada", "lovelace", "gpu-7", "lab", "10.1", "fe80") if word in cleaned.lower()
    ] == []
    useful = "RuntimeError: aten::add of an adapter tried 2.00 GiB at 3 GB/s, in I/O and/or torch 2.11.0"
    assert anonymous(useful) == useful
    site = site_on(H100)
    site.card |= {"id": "adas-box", "name": "Ada's", "aliases": ["ada"], "caveat": "at Ada's desk"}
    assert "ada" not in json.dumps(reported({}, site).card).lower()


def linear_prediction(size):
    """Of a step that takes 1 GiB, and 1 GiB and 10 ms more for each sample, on a card that leaves 79 GiB."""
    batch = size.options["batch"]
    footprint = Footprint(0, (1 + batch) * GIB, True, 79 * GIB)
    claims = {"step_seconds": Claim(0.01 * batch, 0, 0)}
    return SimpleNamespace(batch=batch, footprint=footprint, claims=claims, error_share=0.03)


@pytest.mark.parametrize("free_gib", [1, 3, 4, 9, 16, 40, 200])
def test_sizes_are_the_largest_that_the_predictions_allow(free_gib):
    sizes, room = [Size(None, {"batch": 2**power}) for power in range(9)], min(free_gib, 79)
    chosen = comfortable_size(sizes, linear_prediction, free_gib * GIB)
    allowed = [batch for batch in (1, 2, 4, 8, 16, 32) if 1 + batch <= 0.6 * room]
    assert (chosen and chosen.batch) == max(allowed, default=None)
    filling = filling_size(sizes[:1], linear_prediction, free_gib * GIB)
    assert (filling and filling.batch) == max((b for b in range(1, 99) if 1 + b <= 0.97 * room), default=None)


def test_every_check_has_a_precision_that_each_card_has_and_a_cpu_has_ten_without_extras():
    for gpu, spec in product(map(find_gpu, ("t4", "v100-sxm2-16gb", "h100-sxm", "mi300x")), SUITE):
        for size in spec.sizes_on(gpu):
            assert gpu.bf16_tflops or "bf16" not in size.options["precision"]
    assert sum(spec.cpu_size is not None and not spec.libraries and spec.ranks == 1 for spec in SUITE) >= 10


@pytest.fixture
def fake_cards(monkeypatch):
    """Makes torch.cuda answer for cards that are given as (name, total GiB, used GiB)."""

    def install(*cards):
        def properties(device):
            sizes = {"multi_processor_count": 100, "clock_rate": 1_500_000, "L2_cache_size": 2**25}
            return SimpleNamespace(total_memory=int(cards[device.index][1] * GIB), major=9, minor=0, **sizes)

        def memory(device):
            _, total, used = cards[device.index]
            return int((total - used) * GIB), int(total * GIB)

        answers = {"is_available": lambda: True, "device_count": lambda: len(cards), "mem_get_info": memory}
        answers |= {"get_device_properties": properties, "get_device_name": lambda device: cards[device.index][0]}
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 90000)
        monkeypatch.setattr(local_device.devices, "running_on", lambda _: nullcontext())
        monkeypatch.setattr(local_device, "GpuStopwatch", lambda: lambda work: 0.001)
        for maker in ("rand", "randn"):
            monkeypatch.setattr(
                torch, maker, lambda *sizes, **options: torch.empty(*sizes, **options | {"device": "meta"})
            )

    return install


def test_a_listed_card_is_predicted_from_the_table_with_an_idle_partner(fake_cards):
    fake_cards((H100.name, 79.1, 0.5), (H100.name, 79.1, 30), ("Tesla T4", 14.6, 0.1), (H100.name, 79.1, 0.5))
    site = local_device.site_of(job_for())
    assert site.gpu == find_gpu("h100-sxm") and site.devices == ["cuda:0", "cuda:3"] and not site.warnings
    busy = local_device.site_of(job_for(device="cuda:1"))
    assert "in use" in busy.warnings[0] and reported({"cnn": done(79, 49, "capacity_bytes")}, busy).checks == []
    assert local_device.site_of(job_for(gpu="h100-pcie")).gpu.id == "h100-pcie"


@pytest.mark.parametrize("name", ["NVIDIA Z9000", H100.name])
def test_a_card_that_is_not_listed_at_its_size_is_described_from_the_device(fake_cards, name):
    fake_cards((name, 20, 0.4))
    site = local_device.site_of(job_for())
    assert (site.gpu.id, site.gpu.usable_bytes, site.gpu.capability) == ("local", 20 * GIB, 90)
    assert site.gpu.bf16_tflops and "--gpu" in site.assumptions[0]


def test_cuda_figures_come_from_the_allocator_and_the_driver(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (60, 100))
    monkeypatch.setattr(measuring.devices, "synchronize", lambda _: None)
    meter = SimpleNamespace(peaks=lambda: (20, 38), now=lambda: (10, 35))
    figures = measuring._with_time(meter, torch.device("cuda", 0), [3, 1, 2]).figures
    assert figures == {"peak_allocated_bytes": 20, "peak_reserved_bytes": 38, "capacity_bytes": 95, "step_seconds": 2}
