"""Memory and speed for many workloads of one model, without repeating what two of them share."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from dryfit._base.errors import ModelError
from dryfit._estimate.memory import Footprint, capacity_of, footprint_of
from dryfit._estimate.replay import Replay, default_steps
from dryfit._estimate.scratch import cublas_workspace_bytes
from dryfit._estimate.speed import speed_of
from dryfit._hardware.gpus import Gpu
from dryfit._ir.program import Program
from dryfit._ir.trace import Trace
from dryfit._predict.stepping import Step
from dryfit._results.speed import Speed
from dryfit._transform.program import program_of
from dryfit._workload.mesh import mesh_of
from dryfit._workload.workload import Workload

SPARE_MEMORY = 0.05
SEARCHED_COUNTS = ("gpus", "accumulate")  # always spelled out, since a saved trace brings its own


class Evaluator:
    def __init__(self, trace: Callable[[Workload], Trace], gpus: Mapping[str, Gpu]) -> None:
        self.trace = trace
        self.gpus = gpus
        self._programs: dict[Any, Program] = {}
        self._pipelines: dict[Workload, Step] = {}
        self._peaks: dict[Any, tuple[int, int]] = {}

    def _program(self, workload: Workload, *, fusing: bool) -> tuple[Any, Program]:
        trace = self.trace(workload)
        on_any_card = trace.workload.replace(gpu=None, gpus_per_node=1)
        key = (id(trace.ops), on_any_card, trace.warnings, fusing and workload.compile)
        if key not in self._programs:
            self._programs[key] = program_of(trace, fusing=fusing)
        program = self._programs[key]
        return key, replace(program, trace=replace(program.trace, workload=trace.workload))

    def _pipelined(self, workload: Workload) -> Step:
        if workload not in self._pipelines:
            self._pipelines[workload] = Step(self.trace(workload), self.gpus[workload.gpu or ""])
        return self._pipelines[workload]

    def footprint(self, workload: Workload, spare: float = 0.0) -> Footprint:
        """With `spare`, it fits only if that share of the card is never even reserved."""
        gpu = self.gpus[workload.gpu or ""]
        if mesh_of(workload).pipeline > 1:
            return self._pipelined(workload).footprint().sparing(spare * gpu.usable_bytes)
        key, program = self._program(workload, fusing=False)
        key = (key, cublas_workspace_bytes(gpu))
        if key not in self._peaks:
            replay = Replay(program, gpu, math.inf)
            replay.run(default_steps(program))
            self._peaks[key] = (replay.peak_allocated_bytes, replay.allocator.peak_reserved_bytes)
        (allocated, reserved), capacity = self._peaks[key], capacity_of(program, gpu)
        if not spare and allocated <= capacity < reserved:
            return footprint_of(program, gpu)
        return Footprint(allocated, reserved, reserved <= capacity - spare * gpu.usable_bytes, capacity)

    def speed(self, workload: Workload) -> Speed:
        if mesh_of(workload).pipeline > 1:
            return self._pipelined(workload).speed()
        return speed_of(self._program(workload, fusing=True)[1], self.gpus[workload.gpu or ""])

    def largest_batch(self, candidates: list[Workload], spare: float) -> Workload | None:
        """The last of these, in rising order of batch, that fits. It climbs, so no far too large batch is traced."""
        fitting, failure = None, None
        for workload in candidates:
            try:
                if not self.footprint(workload, spare).fits:
                    return fitting
                fitting = workload
            except ModelError as error:  # batch norm, for one, cannot train on a single sample
                failure = failure or error
        if fitting is None and failure is not None:
            raise failure
        return fitting

    def weights_overflow(self, workload: Workload, trace: Trace, sharing_gpus: int) -> bool:
        """A bound that needs no replay: 16-bit weights, and their gradients if they train, shared perfectly."""
        if workload.quant or trace.facts.get("quantization"):
            return False
        trains = workload.mode == "train"
        least = sum(2 * p.spec.numel * (1 + (trains and p.spec.requires_grad)) for p in trace.parameters)
        return least / sharing_gpus > self.gpus[workload.gpu or ""].usable_bytes


def suited_precision(workload: Workload, gpu: Gpu) -> str:
    """The card's fast 16-bit format. Weights that are trained stay in fp32; frozen ones need not."""
    if not gpu.fp16_tflops:
        return "fp32"
    half = "bf16" if gpu.bf16_tflops else "fp16"
    return f"amp-{half}" if workload.mode == "train" and not workload.lora else half
