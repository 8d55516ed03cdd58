"""The branches that only a GPU takes, run against fakes of torch's CUDA interfaces."""

import os
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from small_models import Net, linear
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.flop_counter import FlopCounterMode

import dryfit
from dryfit._capture import torch_private
from dryfit._commands.calibrate.local_gpu import local_gpu
from dryfit._commands.memory import recorder as recording
from dryfit._dry_run.real_gpus import hide_real_gpus
from dryfit._estimate.timing.calibrated import kernel_times
from dryfit._estimate.timing.device import Device
from dryfit._hardware.gpus import find_gpu
from dryfit._ir.trace import Kernel, TensorSpec
from dryfit._results.calibration import Calibration, Probe
from dryfit._runtime import devices, pipeline
from dryfit._runtime.gpu_stopwatch import GpuStopwatch
from dryfit._workload.workload import Workload

CPU = torch.device("cpu")
MACHINE = devices.machine_of(CPU)
QUICK = {"input": "4", "time_budget": 1e-3, "device": "cpu"}


def claim_gpu(parameter, index=0):
    """Make a parameter say that it is on a GPU."""
    parameter.__class__ = type("OnGpu", (nn.Parameter,), {"device": torch.device("cuda", index)})


@pytest.fixture
def group():
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(("gpus", "current", "expected"), [(4, 0, 3), (4, 2, 2), (1, 0, 0)])
def test_a_group_with_no_named_backend_puts_the_pipeline_on_this_ranks_gpu(group, monkeypatch, gpus, current, expected):
    monkeypatch.setenv("LOCAL_RANK", "3")
    for name, value in {"is_available": True, "device_count": gpus, "current_device": current}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    assert pipeline._default_device(None) == CPU
    monkeypatch.setattr(dist, "get_backend_config", lambda _: "cuda:nccl")
    assert pipeline._default_device(None) == torch.device("cuda", expected)


def test_a_pipeline_that_moves_its_part_still_updates_the_models_buffers(group):
    """torch copies a tensor that is moved to "cpu:0", as it does for a GPU."""
    model, batch = nn.Sequential(nn.BatchNorm1d(4), linear(4, 4)), torch.full((2, 4), 10.0)
    workload = Workload(model="").replace(microbatches=1)
    pipeline.schedule_for(model, (), workload, (batch,), None, None, None, "cpu:0").step(batch)
    assert model[0].running_mean.min() > 0.9


def test_a_model_that_an_earlier_schedule_split_across_devices_is_exported_on_one(monkeypatch):
    model, places = nn.Sequential(linear(4, 4), linear(4, 4)), {}
    claim_gpu(model[1].weight)
    monkeypatch.setattr(pipeline, "_move", places.__setitem__)
    with pipeline._on_one_device(model, (torch.ones(4),)):
        assert places[model[1].weight] == CPU
    assert (places[model[0].weight], places[model[1].weight]) == (CPU, torch.device("cuda", 0))


def test_a_row_is_not_out_of_memory_for_the_other_rows_optimizer_state():
    holders = weakref.WeakSet()

    def room_for_one(optimizer, *_):
        holders.add(optimizer)
        if len(holders) > 1:
            raise torch.OutOfMemoryError

    with register_optimizer_step_pre_hook(room_for_one):
        runs = dryfit.bench(linear(4, 4), batch="1,2", phase="step", **QUICK).runs
    assert [(run.batch, run.status) for run in runs] == [(1, "done"), (2, "done")]


def test_a_row_that_made_the_allocator_retry_is_timed_again_alone(monkeypatch):
    state = SimpleNamespace(now=0.0, retries=0, is_alone=False)

    def forward(net, x):
        is_crowded = len(x) == 2 and not state.is_alone and not x.is_meta
        state.now, state.retries = state.now + (9 if is_crowded else 1), state.retries + is_crowded
        return net.layer(x)

    monkeypatch.setattr(devices, "allocator_count", lambda _: state.retries)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: setattr(state, "is_alone", True))
    monkeypatch.setattr("dryfit._commands.bench.api.perf_counter", lambda: state.now)
    runs = dryfit.bench(Net(forward, layer=linear(4, 4)), batch="1,2", phase="forward", **QUICK).runs
    assert [run.median_seconds for run in runs] == [1, 1]


@pytest.mark.parametrize("failed_allocations", [0, 3])
def test_cudnn_without_a_plan_is_out_of_memory_only_after_a_failed_allocation(monkeypatch, failed_allocations):
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda: {"num_ooms": failed_allocations})
    error = RuntimeError("GET was unable to find an engine to execute this computation")
    assert devices.is_out_of_memory(error) is bool(failed_allocations)


def test_the_gpus_stopwatch_leaves_out_the_hosts_time(monkeypatch):
    clocks = SimpleNamespace(host=0.0, gpu=0.0)

    def launch(seconds):
        clocks.host += 10e-6
        clocks.gpu = max(clocks.gpu, clocks.host) + seconds

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            launch(2e-6)
            self.seconds = clocks.gpu

        def synchronize(self):
            clocks.host = max(clocks.host, self.seconds)

        def elapsed_time(self, end):
            assert end.seconds <= clocks.host
            return 1e3 * (end.seconds - self.seconds)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch_private, "keep_gpu_busy", lambda cycles: launch(cycles / 2e9))
    assert GpuStopwatch()(lambda: [launch(3e-6) for _ in range(20)]) == pytest.approx(60e-6)


@pytest.mark.parametrize(("includes_host", "probed", "expected"), [(False, 4e-6, 4e-6), (True, 16e-6, 6e-6)])
def test_a_gpus_calibration_gives_a_kernel_its_own_time(includes_host, probed, expected):
    spec = TensorSpec.dense((64, 64), "float32")
    kernel = Kernel("aten.relu", (spec,), ("self",), (spec,), trait="pointwise")
    calibration = Calibration(
        machine=MACHINE,
        date="2026-01-01",
        card={},
        host_op_seconds=10e-6,
        probes=[Probe(name="relu", kernels=[kernel], seconds=probed)],
        probes_include_host=includes_host,
    )
    gpu = find_gpu("l4").model_copy(update={"calibration": calibration})
    assert kernel_times([kernel], Device(gpu))[kernel].seconds == pytest.approx(expected)


def test_a_smaller_card_of_a_listed_name_is_measured_beyond_its_cache(monkeypatch):
    found = SimpleNamespace(
        major=8, minor=6, multi_processor_count=28, clock_rate=1_777_000, L2_cache_size=2**27, total_memory=8 * 2**30
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: found)
    monkeypatch.setattr(torch, "rand", lambda *shape, **options: torch.empty(shape, **options | {"device": "meta"}))
    card = local_gpu(torch.device("cuda"), MACHINE.model_copy(update={"name": "NVIDIA GeForce RTX 3060"}), lambda _: 1)
    assert (card.memory_gib, card.bandwidth_gbs) == (8, pytest.approx(2 * 2**30 / 1e9))


@pytest.fixture
def allocators(monkeypatch):
    """GPU number n has n + 1 thousand bytes allocated, and twice that reserved."""

    def statistics(device):
        sizes = {"allocated_bytes": 1000 * (device.index + 1), "reserved_bytes": 2000 * (device.index + 1)}
        return {name: {"all": {"current": size, "peak": size}} for name, size in sizes.items()}

    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", statistics)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    monkeypatch.setattr(devices, "machine_of", lambda _: MACHINE)


@pytest.mark.parametrize("other_mode", [nullcontext(), FlopCounterMode(display=False)])
def test_a_model_that_moves_inside_the_block_is_recorded_on_its_gpu(allocators, other_mode):
    model = linear(4, 4)
    with dryfit.record_memory(model) as recorder, other_mode:
        claim_gpu(model.weight)
        model(torch.ones(4))
        assert (torch_private.top_dispatch_mode() is None) == isinstance(other_mode, nullcontext)
    assert (recorder.result.peak_allocated_bytes, recorder.result.assumptions) == (1000, [])
    assert torch_private.top_dispatch_mode() is None


def test_a_model_on_two_gpus_is_recorded_on_the_fuller_with_a_warning(allocators):
    model = nn.Sequential(linear(4, 4), linear(4, 8))
    for index, layer in enumerate(model):
        claim_gpu(layer.weight, index)
    with pytest.warns(RuntimeWarning, match="Only cuda:1 .* also uses cuda:0"), dryfit.record_memory(model) as recorder:
        model(torch.ones(4))
    assert recorder.result.peak_allocated_bytes == 2000


def test_the_callers_own_weights_on_the_gpu_are_not_the_runs(allocators):
    model = linear(4, 4)
    claim_gpu(model.weight)
    held_bytes = recording._gpu_bytes(model, torch.device("cuda", 0))
    with recording.MemoryRecorder(model, Workload(model=""), held_bytes=held_bytes) as recorder:
        model(torch.ones(4))
    assert (recorder.result.peak_allocated_bytes, recorder.result.peak_reserved_bytes) == (1000 - 64, 2000 - 64)


def test_a_dry_run_starts_cuda_with_no_device_and_keeps_the_scripts_variables(monkeypatch):
    """bitsandbytes and Triton hear the truth in a dry run, and so would have used a real card."""
    visible_at_start = []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    monkeypatch.setattr(
        torch._C,
        "_cuda_getDeviceCount",
        lambda: visible_at_start.append(os.environ["CUDA_VISIBLE_DEVICES"]) or 0,
        raising=False,
    )
    hide_real_gpus()
    assert visible_at_start == ["-1"] and os.environ["CUDA_VISIBLE_DEVICES"] == "0,1"
