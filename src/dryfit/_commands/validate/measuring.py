"""Runs a check for real, and measures its memory and then its time."""

import runpy
import statistics
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from dryfit._capture.sources.load import load_source
from dryfit._commands.bench import distributed
from dryfit._commands.memory.meters import Meter, meter_for
from dryfit._commands.validate.local_device import clock_for
from dryfit._commands.validate.predicting import SCRIPT, SCRIPT_STEPS, Predicted
from dryfit._commands.validate.result import Figure
from dryfit._runtime import devices
from dryfit._runtime.noise import MIN_TIMINGS
from dryfit._runtime.passes import Passes
from dryfit._runtime.real_model import materialized
from dryfit._runtime.sweep import Sweep, Timer
from dryfit._workload.mesh import mesh_of

_HOST = torch.device("cpu")
_MEMORY_STEPS = 3  # the optimizer's state appears in the first, and DDP makes its buckets anew in the second
_HOST_MEMORY_STEPS = 2  # where there is no allocator to settle
_TIMING_SECONDS = {"cuda": 2.0, "cpu": 0.6, "mps": 1.0}
_SCRIPT_WARM_UP_STEPS = 2
_MAX_SCRIPT_TIMINGS = 50


class Stage(NamedTuple):
    figures: dict[Figure, float]
    seconds: list[float]


def measure_model(predicted: Predicted, device: torch.device) -> Iterator[Stage]:
    """Yield the figures of memory, and then those of time if it was predicted."""
    assert predicted.model is not None
    workload, mesh = predicted.workload, mesh_of(predicted.workload)
    with devices.running_on(device):
        source = load_source(predicted.model, workload.image, "random")
        weight_device = _HOST if mesh.sharding else device  # FSDP moves the model a block at a time
        with materialized(source, workload, device, copies_weights=False, weight_device=weight_device) as example:
            passes = distributed.distribute(Passes(source.model, example, workload, device, source.loss), ())
            if workload.mode == "train":
                passes.add_optimizer(foreach=True)  # CUDA's default, and so what is predicted
            meter = _meter(passes)
            if device.type == "cuda":
                torch.cuda.empty_cache()  # of the passes that found DDP's unused weights and fp16's loss scale
            with passes.settings():
                with meter:
                    for _ in range(
                        _MEMORY_STEPS if mesh.replicate > 1 or device.type == "cuda" else _HOST_MEMORY_STEPS
                    ):
                        passes.step()
                    yield Stage(_memory(meter, device), [])
                if "step_seconds" in predicted.claims:
                    yield _with_time(meter, device, _timings(passes))


def _meter(passes: Passes) -> Meter:
    tensors = chain(passes.model.parameters(), passes.model.buffers(), passes.example.tensors())
    if mesh_of(passes.workload).sharding and passes.device.type != "cuda":
        from dryfit._commands.validate.shard_meter import ShardMeter  # some builds of torch have no DTensor

        return ShardMeter(passes.device, tensors)
    return meter_for(passes.device, tensors)


def _timings(passes: Passes) -> list[float]:
    device = passes.device
    if device.type != "cuda" and passes.optimizer is not None:
        passes.add_optimizer()  # with this device's own default, which is what a calibration times
    sweep = Sweep(clock_for(device), _TIMING_SECONDS[device.type], partial(devices.synchronize, device))
    sweep.is_out_of_memory = lambda _: False  # the check reports it
    if passes.workload.gpus > 1:
        sweep.agree = partial(distributed.slowest_rank_seconds, device=device)
    timer = Timer(lambda: lambda: nullcontext(passes.step))
    sweep.run([timer])
    return timer.seconds


def measure_script(predicted: Predicted, device: torch.device) -> Iterator[Stage]:
    """Run the script for as many steps as its dry run took, and then again for its time."""

    def run(steps: int) -> None:
        with patch.object(sys, "argv", [SCRIPT.name, *predicted.flags, f"--device={device}", f"--steps={steps}"]):
            runpy.run_path(str(SCRIPT), run_name="__main__")

    def after_step(*_: object) -> None:
        devices.synchronize(device)
        step_ends.append(clock_for(device)())

    with devices.running_on(device):
        with meter_for(device, ()) as meter:
            run(SCRIPT_STEPS)
            yield Stage(figures := _memory(meter, device), [])
        if claim := predicted.claims.get("step_seconds"):
            wanted = round(_TIMING_SECONDS[device.type] / claim.predicted)
            step_ends: list[float] = []
            with register_optimizer_step_post_hook(after_step):
                run(_SCRIPT_WARM_UP_STEPS + min(max(wanted, MIN_TIMINGS), _MAX_SCRIPT_TIMINGS))
            seconds = [end - start for start, end in pairwise(step_ends[_SCRIPT_WARM_UP_STEPS - 1 :])]
            yield Stage(figures | {"step_seconds": statistics.median(seconds)}, seconds)


def _with_time(meter: Meter, device: torch.device, seconds: list[float]) -> Stage:
    """An allocator may still grow in the timed steps, and a long run would need that too."""
    later_peaks = _memory(meter, device) if device.type == "cuda" else {}
    return Stage(later_peaks | {"step_seconds": statistics.median(seconds)}, seconds)


def _memory(meter: Meter, device: torch.device) -> dict[Figure, float]:
    devices.synchronize(device)  # so that a kernel's fault is reported by this check
    allocated, reserved = meter.peaks()
    if device.type != "cuda":
        return {"peak_allocated_bytes": allocated}
    # By now the context has loaded its kernels, and NCCL its buffers. The rest is the allocator's to take.
    capacity = torch.cuda.mem_get_info(device)[0] + meter.now()[1]
    return {"peak_allocated_bytes": allocated, "peak_reserved_bytes": reserved, "capacity_bytes": capacity}
