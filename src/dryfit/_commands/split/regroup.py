"""Groups the parts that an info.json describes into fewer stages."""

import math
from itertools import pairwise

import numpy as np

from dryfit._base.errors import WorkloadError
from dryfit._commands.split.result import Split, Stage, imbalance_of
from dryfit._models.parts_info import PartsInfo, noise_warnings
from dryfit._pipeline.balance import BalanceMetric
from dryfit._pipeline.partition import PartitionProblem, best_partition
from dryfit._pipeline.pieces import running_total
from dryfit._pipeline.timetable import PipelineSchedule, simulate, slots_of
from dryfit._results.base import basis_of
from dryfit._workload.workload import Workload

_ITEM_BYTES = 4


def regrouped(info: PartsInfo, workload: Workload, by: BalanceMetric) -> Split:
    schedule, count = PipelineSchedule.of(workload), len(info.flops)
    if schedule.chunks > count:
        raise WorkloadError(f"{workload.model} has {count} parts, which cannot make {schedule.chunks}. Ask for fewer.")
    sent = [_ITEM_BYTES * math.prod(size or workload.seq or 1 for size in shape) for shape in info.shapes]
    total = running_total(info.flops if by == "flops" else info.times if by == "time" else info.params)
    problem = PartitionProblem(
        lambda _, starts, ends: total[ends] - total[starts], [total] * schedule.chunks, np.array(sent, float)
    )
    found = None if workload.at else best_partition(problem)
    bounds = found.bounds if found else _given_bounds(workload, count, schedule.chunks)
    stages = [
        Stage(
            gpu=None,
            modules=[str(part) for part in range(start, end)],
            params=sum(info.params[start:end]),
            forward_flops=round(2 * sum(info.flops[start:end])),
            backward_flops=0,
            seconds=math.fsum(info.times[start:end]),
            peak_bytes=_ITEM_BYTES * sum(info.params[start:end]),
            peak_reserved_bytes=None,
            fits=None,
            output_bytes=sent[end],
        )
        for start, end in pairwise(bounds)
    ]
    seconds = [stage.seconds for stage in stages], [0.0] * len(stages)
    ends = simulate(schedule, *seconds)
    step_seconds, cuts = max(ends.values()), [str(bound) for bound in bounds[1:-1]]
    assumptions = [
        "Modules are the file's parts, from 0. FLOPs are twice the file's multiply-adds, and leave out attention",
        f"Times are the file's, without links. Memory is the weights alone, at {_ITEM_BYTES} bytes each",
    ]
    if workload.seq is None and any(0 in shape for shape in info.shapes):
        assumptions.append("Outputs are given for one token; --seq sets the length")
    batch = next(iter(info.shapes[0]), 1) or 1
    return Split(
        workload=workload.replace(at=tuple(cuts)),
        assumptions=assumptions,
        warnings=noise_warnings(info),
        basis=basis_of(
            counted=("params", "forward_flops", "output_bytes", "peak_bytes"),
            predicted=("step_seconds", "bubble", "timetable"),
            measured=("seconds",),
        ),
        by=by,
        cuts=cuts,
        split_spec={},
        imbalance=imbalance_of([stage.weight(by) for stage in stages]),
        optimality_gap=None if workload.at else 0.0,
        fits=None,
        step_seconds=step_seconds,
        step_seconds_low=None,
        step_seconds_high=None,
        samples_per_second=step_seconds and batch * schedule.microbatches / step_seconds,
        bubble=step_seconds and max(1 - schedule.microbatches * sum(seconds[0]) / schedule.stages / step_seconds, 0),
        stages=stages,
        timetable=slots_of(schedule, ends, seconds),
    )


def _given_bounds(workload: Workload, count: int, parts: int) -> list[int]:
    numbers = {str(part): part for part in range(1, count)}
    cuts = sorted({numbers[name] for name in workload.at if name in numbers})
    if not len(cuts) == len(workload.at) == parts - 1:
        raise WorkloadError(
            f"--at cannot be {','.join(workload.at)}. Name {parts - 1} different parts, from 1 to {count - 1}."
        )
    return [0, *cuts, count]
