"""Finds a program's peak memory, and whether it fits a GPU."""

import math
from typing import NamedTuple

from dryfit._estimate.convolution_scratch import cudnn_scratch_bytes
from dryfit._estimate.replay import Replay, default_steps
from dryfit._estimate.scratch import context_bytes, cublas_workspace_bytes
from dryfit._hardware.gpus import Gpu
from dryfit._ir.program import Program
from dryfit._ir.sharding_units import LOADING_FACT
from dryfit._ir.trace import Trace

# How far a fit can be off, as a share of the GPU: the peak's error, and the context's and NCCL's.
_ERROR_ON_ONE_GPU, _ERROR_OTHERWISE = 0.03, 0.08
ERROR_UNDER_A_TRAINER = 0.15  # whose release and kernels may differ from those that are modelled


class Footprint(NamedTuple):
    """A program's peak memory on a GPU. When it does not fit, the peaks are those that it would reach with no limit."""

    peak_allocated_bytes: int
    peak_reserved_bytes: int
    fits: bool
    capacity_bytes: int
    needs_retries: bool = False  # it fits only once the allocator has emptied its cache


def capacity_of(program: Program, gpu: Gpu) -> int:
    """Return the bytes that the allocator can reserve: the GPU's usable memory less the CUDA and NCCL contexts."""
    replicas_communicate = program.trace.workload.mode == "train" or bool(program.recorded_steps)
    capacity = gpu.usable_bytes - context_bytes(gpu, program.mesh, replicas_communicate)
    return capacity - math.ceil(gpu.correction.withheld_share * max(capacity, 0)) if gpu.correction else capacity


def loading_bytes(program: Program) -> int:
    """Return what a GPU holds before the first step, where that may be more than in any step."""
    nbytes: int = program.trace.facts.get(LOADING_FACT, 0)
    return nbytes


def error_of_fit(program: Program) -> float:
    """Return the share of the GPU by which measured runs like this one have differed from their prediction."""
    workload = program.trace.workload
    if workload.trainer != "plain":
        return ERROR_UNDER_A_TRAINER
    is_simple = program.mesh.gpus == 1 and not (workload.quant or program.trace.has_adapters)
    return _ERROR_ON_ONE_GPU if is_simple else _ERROR_OTHERWISE


def replay_within_capacity(
    program: Program, gpu: Gpu, capacity: float, steps: int, expandable: bool
) -> tuple[Replay, bool]:
    """Return a finished replay and whether it fits. If it does not fit, the replay is the one with no limit.

    The unlimited replay runs first, since a limit changes nothing until it is reached.
    """
    unlimited = Replay(program, gpu, math.inf, expandable=expandable)
    unlimited.run(steps)
    if unlimited.allocator.peak_reserved_bytes <= capacity:
        return unlimited, True
    limited = _limited_replay(program, gpu, capacity, steps, expandable, unlimited.peak_allocated_bytes)
    return limited or unlimited, limited is not None


def footprint_of(
    program: Program, gpu: Gpu, steps: int | None = None, *, expandable: bool = False, spare_bytes: float = 0
) -> Footprint:
    """Replay a program and return its peaks. With `spare_bytes`, it fits only if that much is never reserved."""
    capacity, steps = capacity_of(program, gpu), steps or default_steps(program)
    allocated, reserved = _unlimited_peaks(program, gpu, steps, expandable)
    if loading_bytes(program) > capacity - spare_bytes:
        return Footprint(allocated, max(reserved, loading_bytes(program)), False, capacity)
    may_fit_after_retry = reserved > capacity and not spare_bytes
    if may_fit_after_retry and (limited := _limited_replay(program, gpu, capacity, steps, expandable, allocated)):
        peaks = limited.peak_allocated_bytes, limited.allocator.peak_reserved_bytes
        return Footprint(*peaks, fits=True, capacity_bytes=capacity, needs_retries=True)
    return Footprint(allocated, reserved, reserved <= capacity - spare_bytes, capacity)


def largest_cudnn_scratch(trace: Trace, gpu: Gpu) -> int:
    """Return the allowance for the scratch of the largest convolution, or 0 if cuDNN runs none."""
    return max(map(cudnn_scratch_bytes, {op.kernel for op in trace.ops}), default=0) if gpu.device == "cuda" else 0


def cudnn_scratch_at_peak(program: Program, gpu: Gpu, steps: int, expandable: bool) -> int:
    """Return how far the allowance for cuDNN's scratch raises the allocated peak."""
    if not largest_cudnn_scratch(program.trace, gpu):
        return 0
    replay = Replay(program, gpu, math.inf, expandable=expandable, with_cudnn_scratch=True)
    replay.run(steps)
    return max(replay.peak_allocated_bytes - _unlimited_peaks(program, gpu, steps, expandable)[0], 0)


def fits_with_cudnn_scratch(program: Program, gpu: Gpu, steps: int | None, expandable: bool) -> bool:
    """Return whether every convolution finds room for its allowance. Without it, torch tries cuDNN's slower plans."""
    replay = Replay(program, gpu, capacity_of(program, gpu), expandable=expandable, with_cudnn_scratch=True)
    return replay.fits(steps or default_steps(program))


def _unlimited_peaks(program: Program, gpu: Gpu, steps: int, expandable: bool) -> tuple[int, int]:
    """Return the peak allocated and reserved bytes with no limit on memory.

    The GPU then matters only through the size of its cuBLAS workspace, so several GPUs share one replay.
    """
    key = (cublas_workspace_bytes(gpu), steps, expandable)
    if key not in program.peak_bytes:
        replay = Replay(program, gpu, math.inf, expandable=expandable)
        replay.run(steps)
        program.peak_bytes[key] = replay.peak_allocated_bytes, replay.allocator.peak_reserved_bytes
    return program.peak_bytes[key]


def _limited_replay(
    program: Program, gpu: Gpu, capacity: float, steps: int, expandable: bool, unlimited_allocated_bytes: int
) -> Replay | None:
    """Return the replay in which the allocator makes room by emptying its cache, or None if that is not enough."""
    if unlimited_allocated_bytes > 1.1 * capacity:  # beyond that, no other packing can help
        return None
    if gpu.correction:  # less room can by luck pack better, and a correction must never be what makes a run fit
        uncorrected = Replay(program, gpu, capacity_of(program, gpu.uncorrected), expandable=expandable)
        if not uncorrected.fits(steps):
            return None
    limited = Replay(program, gpu, capacity, expandable=expandable)
    return limited if limited.fits(steps) else None
