"""Summarizes a memory log or an info.json."""

import math
from collections.abc import Sequence
from itertools import groupby, pairwise

from dryfit._commands.memory.growth import MIN_STEPS, growth_per_step
from dryfit._commands.show.repetition import samples_per_step
from dryfit._commands.show.result import LoggedStep, MemoryLog, Part, Parts
from dryfit._commands.split.result import imbalance_of
from dryfit._models.parts_info import PartsInfo, noise_warnings
from dryfit._pipeline.balance import BalanceMetric
from dryfit._results.base import basis_of
from dryfit._workload.workload import Workload


def parts_summary(name: str, info: PartsInfo) -> Parts:
    weights: dict[BalanceMetric, Sequence[float]] = {"flops": info.flops, "time": info.times, "memory": info.params}
    parts = [
        Part(output_shape=shape, flops=round(flops), seconds=seconds, params=params)
        for shape, flops, seconds, params in zip(info.shapes[1:], info.flops, info.times, info.params, strict=True)
    ]
    warnings = noise_warnings(info)
    return Parts(
        workload=Workload(model=name, mode="infer"),
        assumptions=["FLOPs are the file's: multiply-adds, without attention. A tied weight counts in each part"],
        warnings=warnings,
        basis=basis_of(counted=("flops", "params"), measured=("seconds",)),
        input_shape=info.shapes[0],
        flops=sum(part.flops for part in parts),
        seconds=math.fsum(info.times),
        params=sum(info.params),
        imbalance={by: imbalance_of(each) for by, each in weights.items()},
        times_are_noisy=bool(warnings),
        parts=parts,
    )


def memory_log_summary(
    name: str, allocated: list[int], labels: list[str] | None, step_samples: int | None
) -> MemoryLog:
    """Divide a log into steps and measure its growth.

    The steps come from the user's `step_samples`, else from the file's `labels`, else from the log's period.
    """
    assumptions = ["The peak is the highest sample; memory may have been higher between two"]
    if labels and not step_samples:
        lengths = [len(list(run)) for _, run in groupby(labels)]
        step_samples = lengths[0] if len(set(lengths[:-1])) <= 1 and lengths[-1] <= lengths[0] else None
    else:
        if not step_samples and (step_samples := samples_per_step(allocated)):
            assumptions.append(
                "Steps are found from how the log repeats, from its first line; --samples-per-step sets them"
            )
        whole, rest = divmod(len(allocated), step_samples) if step_samples else (0, 0)
        lengths = [step_samples or 0] * whole + ([rest] if rest else [])
    steps: list[LoggedStep] = []
    start = 0
    for length in lengths:
        first, *_ = samples = allocated[start : start + length]
        growth = first - steps[-1].first_bytes if steps else None
        steps.append(
            LoggedStep(
                samples=length, first_bytes=first, peak_bytes=max(samples), last_bytes=samples[-1], growth_bytes=growth
            )
        )
        start += length
    growth = _lasting_growth([step.first_bytes for step in steps])
    warnings = []
    if growth:
        warnings.append(
            f"Memory keeps growing, by {growth / 2**20:.4g} MiB a step. Look for tensors that the loop keeps"
        )
    if not steps:
        warnings.append("No steps repeat in it. If it has several, or a line for each, give --samples-per-step")
    return MemoryLog(
        workload=Workload(model=name),
        assumptions=assumptions,
        warnings=warnings,
        basis=basis_of(measured=("peak_allocated_bytes", "growth_bytes_per_step", "steps", "allocated_bytes")),
        samples=len(allocated),
        samples_per_step=step_samples,
        peak_allocated_bytes=max(allocated),
        growth_bytes_per_step=growth,
        steps=steps,
        allocated_bytes=allocated,
    )


def _lasting_growth(starts: list[int]) -> int | None:
    later = starts[1:]
    if len(later) < 2:
        return None
    if len(later) >= MIN_STEPS:
        return growth_per_step(starts)
    keeps_rising = all(after > before for before, after in pairwise(later))
    return round((later[-1] - later[0]) / (len(later) - 1)) if keeps_rising else 0
