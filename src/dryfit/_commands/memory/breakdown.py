"""Builds the result of `memory`: the timeline, and what fills the GPU at the peak."""

import heapq
import math
from typing import NamedTuple

from dryfit._commands.memory.result import Breakdown, Contents, LiveTensor, Memory, TimelinePoint
from dryfit._commands.memory.weights_by_module import weights_by_module
from dryfit._estimate.memory import (
    capacity_of,
    cudnn_scratch_at_peak,
    error_of_fit,
    fits_with_cudnn_scratch,
    loading_bytes,
    replay_within_capacity,
)
from dryfit._estimate.replay import Replay, ReplayPoint, default_steps
from dryfit._hardware.gpus import Gpu
from dryfit._ir.module_tree import children_of
from dryfit._ir.program import Program
from dryfit._ir.trace import EXIT, FORWARD_PHASES, NO_CALL, Label, Op
from dryfit._report import units
from dryfit._results.base import basis_of

_LARGEST_TENSORS = 10
_NOTED_SCRATCH_SHARE = 0.02


def memory_of(program: Program, gpu: Gpu, steps: int | None = None, *, expandable: bool = False) -> Memory:
    """Replay a program and describe its memory. If the workload names no GPU, `gpu` only sizes the workspaces."""
    return replayed(program, gpu, steps, expandable=expandable).memory


class Replayed(NamedTuple):
    memory: Memory
    peak_storages: list[int]  # alive at the peak
    step_peak_bytes: dict[int, int]  # allocated, by the step's number


def replayed(program: Program, gpu: Gpu, steps: int | None, *, expandable: bool) -> Replayed:
    trace, steps = program.trace, steps or default_steps(program)
    capacity = None if trace.workload.gpu is None else capacity_of(program, gpu)
    settled, fits = replay_within_capacity(program, gpu, math.inf if capacity is None else capacity, steps, expandable)
    observer = _TimelineObserver(Replay(program, gpu, settled.allocator.capacity_bytes, expandable=expandable), settled)
    observer.replay.run(steps, observer.observe)
    peak = next(point for point in observer.timeline if point.event == "peak")
    reserved = settled.allocator.peak_reserved_bytes

    warnings = list(trace.warnings)
    if capacity is not None:
        warnings += _margin_warnings(program, gpu, settled, fits, steps, expandable)
    assumptions = [*trace.assumptions, *_assumptions(program, gpu)]
    scratch = cudnn_scratch_at_peak(program, gpu, steps, expandable)
    if scratch and capacity is not None and fits and not fits_with_cudnn_scratch(program, gpu, steps, expandable):
        warnings.append(
            f"It leaves no room for the {units.size(scratch)} of scratch that cuDNN may want. Convolutions then take "
            "slower plans, and fail if none is small enough. A smaller batch or channels-last images make room"
        )
    elif scratch > _NOTED_SCRATCH_SHARE * peak.allocated_bytes:
        assumptions.append(f"cuDNN's scratch for convolutions may add about {units.size(scratch)} to the peaks")
    needed = reserved
    if capacity is not None and loading_bytes(program) > capacity:
        fits, needed = False, max(reserved, loading_bytes(program))
        warnings.insert(
            0,
            f"Before it is sharded, the quantized model is loaded whole on each GPU, which takes "
            f"{units.size(loading_bytes(program))}. Under FSDP, axolotl's cpu_ram_efficient_loading loads it to the "
            "host instead (--habit fsdp_loads_on_gpu=false)",
        )
    memory = Memory(
        workload=trace.workload,
        assumptions=assumptions,
        warnings=warnings,
        basis=basis_of(
            predicted=("peak_allocated_bytes", "peak_reserved_bytes", "fits", "headroom_bytes", "breakdown", "timeline")
        ),
        peak_allocated_bytes=peak.allocated_bytes,
        peak_reserved_bytes=reserved,
        peak_phase=peak.phase,
        peak_module=peak.module,
        fits=None if capacity is None else fits,
        headroom_bytes=None if capacity is None else capacity - needed,
        capacity_bytes=capacity,
        convolution_scratch_bytes=scratch,
        steps=steps,
        expandable_segments=expandable,
        breakdown=Breakdown(
            **peak.contents.model_dump(),
            fragmentation=reserved - peak.allocated_bytes,
            context=gpu.usable_bytes - capacity_of(program, gpu),
        ),
        weights_by_module=weights_by_module(trace),
        largest_tensors=observer.largest_tensors,
        remedies=[],
        timeline=observer.timeline,
    )
    return Replayed(memory, observer.peak_storages, observer.step_peak_bytes)


def _assumptions(program: Program, gpu: Gpu) -> list[str]:
    workload, notes = program.trace.workload, []
    if workload.gpu is None:
        notes.append(f"Without --gpu, kernels and workspaces are those of the {gpu.name}")
    elif gpu.usable_gib is None:
        notes.append(f"The {gpu.name}'s usable memory is unverified, and taken as 98% of {gpu.memory_gib:g} GiB")
    if any(op.phase == "last_decode" and op.allocates for op in program.trace.ops) or workload.mode == "generate":
        notes.append("A growing cache leaves more reserved than is shown; the allocator returns that when it must")
    return notes


def _margin_warnings(
    program: Program, gpu: Gpu, settled: Replay, fits: bool, steps: int, expandable: bool
) -> list[str]:
    capacity, error = capacity_of(program, gpu), error_of_fit(program)
    other_capacity = capacity * (1 - error if fits else 1 + error)
    warnings = []
    is_near = settled.allocator.peak_reserved_bytes > other_capacity if fits else True
    could_flip = is_near and (fits or settled.peak_allocated_bytes <= other_capacity)
    if could_flip and Replay(program, gpu, other_capacity, expandable=expandable).fits(steps) != fits:
        outcome = "run out of memory" if fits else "just fit"
        warnings.append(f"The margin is within this estimate's error of {error:.0%}, so the real run may {outcome}")
    if fits and settled.allocator.retries:
        warnings.append("It fits only after the allocator returns cached memory and retries, which can slow steps")
    return warnings


class _TimelineObserver:
    """An observer that samples a second replay, after the first has located the peak."""

    def __init__(self, replay: Replay, settled: Replay) -> None:
        self.replay = replay
        self.timeline: list[TimelinePoint] = []
        self.largest_tensors: list[LiveTensor] = []
        self.peak_storages: list[int] = []
        self.step_peak_bytes: dict[int, int] = {}
        self._trace = replay.program.trace
        self._peak_position = settled.peak_position
        self._is_leaf = [not children for children in children_of(self._trace.modules)]
        self._module_ends: dict[int, set[int]] = {}
        self._makers: dict[int, Op] = {}

    def observe(self, position: int, point: ReplayPoint, is_over: bool) -> None:
        op = point.ops[point.index]
        if not is_over:
            allocated_bytes = self.replay.allocator.allocated_bytes
            self.step_peak_bytes[point.step] = max(self.step_peak_bytes.get(point.step, 0), allocated_bytes)
            self._makers.update(dict.fromkeys(op.allocates, op))
            if position == self._peak_position:
                self._sample(point, "peak")
                self.largest_tensors, self.peak_storages = self._largest_tensors(), list(self.replay.live)
            elif position == 0 or op.phase == "optimizer":
                self._sample(point, "boundary")
            return
        if id(point.ops) not in self._module_ends:
            self._module_ends[id(point.ops)] = self._find_module_ends(point.ops)
        if point.index in self._module_ends[id(point.ops)]:
            self._sample(point, "module")
        if point.index + 1 == len(point.ops) or _phase(point.ops[point.index + 1]) != _phase(op):
            self._sample(point, "boundary")

    def _find_module_ends(self, ops: list[Op]) -> set[int]:
        """Return the ops that end a leaf module's forward, or the backward of a leaf that has parameters."""
        forward: set[int] = set()
        backward: dict[int, int] = {}
        for index, op in enumerate(ops):
            module = self._trace.module_of(op)
            if op.call == NO_CALL or not self._is_leaf[module]:
                continue
            if op.kernel is EXIT and op.phase in FORWARD_PHASES:
                forward.add(index)
            elif op.phase == "backward" and op.kernel.trait != "marker":
                # A script's modules do not list their parameters.
                is_sampled = self._trace.modules[module].parameters or self.replay.program.recorded_steps
                backward |= {op.call: index} if is_sampled else {}
        return forward | set(backward.values())

    def _sample(self, point: ReplayPoint, event: str) -> None:
        op, held, allocator = point.ops[point.index], self.replay.bytes_by_role, self.replay.allocator
        named = {
            "weights": held["weight"] + held["buffer"],
            "gradients": held["gradient"],
            "optimizer_state": held["optimizer"],
            "activations": held["activation"] + held["input"],
            "cache": held["cache"],
            "reference_model": held["reference"],
            "vllm": held["vllm"],
        }
        self.timeline.append(
            TimelinePoint(
                step=point.step,
                phase=_phase(op),
                module=self._trace.module_name(op),
                event=event,  # type: ignore[arg-type]
                allocated_bytes=allocator.allocated_bytes,
                reserved_bytes=allocator.reserved_bytes,
                contents=Contents(**named, temporaries=allocator.allocated_bytes - sum(named.values())),
            )
        )

    def _largest_tensors(self) -> list[LiveTensor]:
        trace = self._trace
        labels = {parameter.storage: Label(parameter.name, parameter.spec) for parameter in trace.parameters}
        labels |= trace.labels
        tensors = []
        for storage in heapq.nlargest(_LARGEST_TENSORS, self.replay.live, lambda s: trace.storages[s].nbytes):
            nbytes, role, *_ = trace.storages[storage]
            module, name, spec = "", None, None
            if maker := self._makers.get(storage):
                module, name = trace.module_name(maker), None if maker.kernel.trait == "marker" else maker.kernel.name
                spec = dict(zip(maker.writes, maker.kernel.outputs, strict=False)).get(storage)
            module, spec = labels.get(storage, (module, spec))
            shape, dtype = (list(spec.shape), spec.dtype) if spec else (None, None)
            tensors.append(LiveTensor(bytes=nbytes, role=role, module=module, op=name, shape=shape, dtype=dtype))
        return tensors


def _phase(op: Op) -> str:
    return {"recompute": "backward", "first_decode": "decode", "last_decode": "decode"}.get(op.phase, op.phase)
