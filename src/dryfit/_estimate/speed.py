"""Predicts a step's time, its bottleneck, its throughput and its energy."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from dryfit._base.errors import ModelError
from dryfit._estimate.timing.collectives import Nodes
from dryfit._estimate.timing.device import Device
from dryfit._estimate.timing.kernel_time import Constants, fitted_constants
from dryfit._estimate.timing.offload import offload_assumption
from dryfit._estimate.timing.products import multiplied_dtype
from dryfit._estimate.timing.schedule import KernelCost, Span, StepTimeline, costs_of
from dryfit._estimate.timing.uncertainty import range_of, regime_of
from dryfit._hardware.gpus import Gpu
from dryfit._ir.program import Program
from dryfit._ir.trace import Kernel
from dryfit._ir.work import uncounted_warnings
from dryfit._results.base import basis_of
from dryfit._results.speed import Bound, Speed
from dryfit._workload.objectives import tokens_per_sample

# Shares of the card's power limit. They are usual figures, and were not measured.
POWER_SHARES: dict[Bound, float] = {"compute": 0.95, "memory": 0.75, "communication": 0.4, "host": 0.3, "offload": 0.3}
_PHASE_NAMES = {"first_decode": "decode", "last_decode": "decode"}


def speed_of(
    program: Program, gpu: Gpu, constants: Constants | None = None, on_span: Callable[[Span], None] | None = None
) -> Speed:
    """Predict a program's speed on a GPU. `on_span` is called for each kernel and collective."""
    constants = constants or fitted_constants()
    timeline = StepTimeline(program, costs_of(program, gpu, constants), constants, on_span)
    return speed_from(timeline, program, gpu, constants)


def joules_of(gpu: Gpu, seconds_by_bound: dict[Bound, float]) -> float:
    """Return one GPU's energy, from its power limit and the time spent under each bottleneck."""
    return gpu.watts * sum(POWER_SHARES[bound] * seconds for bound, seconds in seconds_by_bound.items())


def step_figures(seconds: float, spread: float, samples: float) -> dict[str, Any]:
    """Return a step's time, range and throughput. `spread` is the factor from the time to either end of the range."""
    return {
        "step_seconds": seconds,
        "step_seconds_low": seconds / spread,
        "step_seconds_high": seconds * spread,
        "samples_per_second": samples / seconds,
    }


def speed_from(timeline: StepTimeline, program: Program, gpu: Gpu, constants: Constants) -> Speed:
    """Summarize a simulated step as a Speed result."""
    trace, costs, seconds = program.trace, timeline.costs, timeline.seconds
    workload = trace.workload
    if not seconds:
        raise ModelError(f"{workload.model} runs nothing on the GPU, so it has no speed. Check its inputs.")
    waits = {"host": timeline.host_wait_seconds, "communication": timeline.link_wait_seconds}
    if timeline.offload_seconds:
        waits["offload"] = timeline.offload_wait_seconds
    by_kind: defaultdict[str, float] = defaultdict(float, waits)
    by_bound: dict[Bound, float] = {"compute": 0.0, "memory": 0.0, **waits}  # type: ignore[dict-item]
    for kernel, spent in timeline.by_kernel.items():
        by_kind[costs[kernel].time.work.kind] += spent
        by_bound["compute" if costs[kernel].time.is_compute_bound else "memory"] += spent
    by_phase: defaultdict[str, float] = defaultdict(float)
    for phase, spent in timeline.by_phase.items():
        by_phase[_PHASE_NAMES.get(phase, phase)] += spent

    spread, range_warnings = range_of(program, gpu, costs, timeline, constants)
    samples = workload.micro_batch * program.mesh.replicas * workload.accumulate
    tokens = tokens_per_sample(workload)
    later_tokens = (workload.new_tokens or 1) - 1 if workload.mode == "generate" else 0
    unknown = {kernel.name for kernel, cost in costs.items() if cost.time.work.kind == "unknown"}
    figures = {
        **step_figures(seconds, spread, samples),
        "tokens_per_second": tokens and tokens * samples / seconds,
        "first_token_seconds": by_phase.get("prefill") if workload.mode == "generate" else None,
        "next_token_seconds": by_phase["decode"] / later_tokens if later_tokens else None,
        "bound": max(by_bound, key=by_bound.__getitem__),
        "mfu": _useful_seconds_at_peak(program, gpu, costs) / seconds,
        "joules_per_sample": program.mesh.gpus * joules_of(gpu, by_bound) / samples,
        "seconds_by_phase": dict(by_phase),
        "seconds_by_kind": {kind: spent for kind, spent in sorted(by_kind.items(), key=lambda item: -item[1]) if spent},
        "seconds_by_bound": by_bound,
    }
    return Speed(
        workload=workload,
        assumptions=[*trace.assumptions, *_assumptions(program, gpu)],
        warnings=[*trace.warnings, *uncounted_warnings(list(unknown)), *range_warnings],
        basis=basis_of(predicted=figures),
        measured_on=constants["range"]["measured"].get(regime_of(program), []),
        **figures,
    )


def _useful_seconds_at_peak(program: Program, gpu: Gpu, costs: dict[Kernel, KernelCost]) -> float:
    """Return the time that the model's FLOPs would take at peak rate, for MFU. Recomputation is left out."""
    trace, device = program.trace, Device.running(program.trace.workload, gpu)
    flops: defaultdict[Kernel, float] = defaultdict(float)
    for op in trace.ops:
        if op.phase != "recompute" and (work := costs[op.kernel].time.work).flops:
            flops[op.kernel] += work.flops * trace.repeats(op.phase)
    seconds = 0.0
    for kernel, total in flops.items():
        allows_tf32 = device.tf32_matmul or costs[kernel].time.work.kind != "matmul"
        dtype = multiplied_dtype(kernel, kernel.inputs[0].dtype if kernel.inputs else "float32")
        seconds += total / device.matrix_rate(dtype, allows_tf32=allows_tf32)[0]
    return seconds * trace.workload.accumulate


def _assumptions(program: Program, gpu: Gpu) -> list[str]:
    workload, mesh = program.trace.workload, program.mesh
    notes = ["Data is on the GPU in time; energy is the GPUs' alone, from their power limit"]
    if gpu.calibration:
        machine, date = gpu.calibration.machine, gpu.calibration.date[:10]
        notes = [
            f"Times rest on the calibration of {date}, with torch {machine.versions.get('torch')}; energy is a guess"
        ]
        notes += gpu.calibration.assumptions
    if mesh.gpus > 1 and gpu.link_gbs:
        notes.append(
            f"Cards in a node are linked at {gpu.link_gbs:g} GB/s each way, a figure that is mostly unverified"
        )
    if workload.offload:
        notes.append(offload_assumption(gpu, workload))
    if mesh.gpus > workload.gpus_per_node:
        gigabits = 8 * Nodes.of(workload).network_gbs(gpu)
        notes.append(f"Each node of {workload.gpus_per_node} has {gigabits:,.0f} Gb/s to the others (--network)")
    return notes
