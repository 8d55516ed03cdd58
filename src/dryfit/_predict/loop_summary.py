"""What the bounds need to know of the loop around a pass: its collectives, copies and optimizer, and what it holds.

The loop's own rewrites are run on an outline of the pass, in which one marker stands for each stretch of work and one
weight for each block's. Nothing here knows what a sharding or an optimizer does.
"""

from collections import defaultdict
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from dryfit._ir.experts import is_expert_stack
from dryfit._ir.folding import module_multiples
from dryfit._ir.module_tree import ROOT
from dryfit._ir.outlines import MERGED_FACT, Merged
from dryfit._ir.program import Program
from dryfit._ir.sharding_units import fsdp_units
from dryfit._ir.trace import (
    BACKWARD_PHASES,
    EXIT,
    GRADIENT_READY,
    NO_CALL,
    Call,
    Kernel,
    Op,
    Parameter,
    Storage,
    TensorSpec,
    Trace,
)
from dryfit._transform.editing import gradients_of
from dryfit._transform.program import loop_of
from dryfit._workload.workload import Workload

_WORK = Kernel("dryfit.work", trait="marker")
_SAMPLE_ACCUMULATION = 4  # gives a first micro-batch, a repeated one and a last one

# A step is timed in stretches: the forward and backward of those three micro-batches, and then the optimizer.
STRETCHES = 7
FIRST, REPEATED, LAST, UPDATE = 0, 2, 4, 6


class LoopBytes(NamedTuple):
    """Bytes of weights, gradients and state on a rank that has the undivided model."""

    resident: float  # for the whole step
    gradients: float  # beyond those, from the first micro-batch's end
    least: float  # at any point in the last micro-batch
    update: float  # at the optimizer's peak


class LoopKernel(NamedTuple):
    """A kernel of the loop. A collective that `overlaps` holds up its stretch only if `is_awaited` there."""

    stretch: int
    kernel: Kernel
    runs: float
    overlaps: bool
    is_awaited: bool


class LoopSummary(NamedTuple):
    kernels: list[LoopKernel]
    nbytes: LoopBytes


def outline_of(trace: Trace) -> Trace:
    """Return a pass without its work. A folded trace's template gets the weights of all its copies."""
    units, multiples, ready = fsdp_units(trace), module_multiples(trace), gradients_of(trace.ops)
    groups: defaultdict[tuple[int, str, bool, bool, bool], list[tuple[Parameter, int]]] = defaultdict(list)
    owners = {number: index for index, module in enumerate(trace.modules) for number in module.parameters}
    for number, (parameter, unit) in enumerate(zip(trace.parameters, units.of_parameters(trace), strict=True)):
        is_packed = trace.storages[parameter.storage].nbytes < parameter.spec.nbytes
        key = (unit, parameter.spec.dtype, parameter.storage in ready, is_packed, is_expert_stack(parameter))
        groups[key].append((parameter, multiples[owners.get(number, ROOT)]))

    storages, parameters, merged = list[Storage](), list[Parameter](), Merged()
    numbers_by_unit: defaultdict[int, tuple[int, ...]] = defaultdict(tuple)
    ready_ops: defaultdict[int, list[Op]] = defaultdict(list)
    for (unit, dtype, is_trained, *_), members in groups.items():
        spec = TensorSpec.dense((sum(p.spec.numel * multiple for p, multiple in members),), dtype, is_trained)
        weight, gradient = len(storages), len(storages) + 1
        nbytes = sum(trace.storages[p.storage].nbytes * multiple for p, multiple in members)
        unsharded_bytes = sum(trace.storages[p.storage].unsharded_bytes * multiple for p, multiple in members)
        storages.append(Storage(nbytes, "weight", unsharded_bytes=unsharded_bytes))
        numbers_by_unit[unit] += (len(parameters),)
        parameters.append(Parameter(members[0][0].name, spec, weight))
        merged[parameters[-1].name] = [p for p, multiple in members for _ in range(multiple)]
        if is_trained:
            storages.append(Storage(spec.nbytes, "gradient"))
            index = max(ready[p.storage][0] for p, _ in members)
            ready_ops[index].append(Op(GRADIENT_READY, "backward", NO_CALL, (weight,), (gradient,), (gradient,)))

    def place(index: int) -> tuple[int, str]:
        op = trace.ops[index]
        unit = NO_CALL if op.call == NO_CALL else units.of_module[trace.module_of(op)]
        return unit, "backward" if op.phase in BACKWARD_PHASES else op.phase

    ops = []
    for (unit, phase), indices in groupby(range(len(trace.ops)), place):
        ops += [Op(_WORK, phase, unit), Op(EXIT, phase, unit)]  # type: ignore[arg-type]
        ops += (replace(op, call=unit) for index in indices for op in ready_ops.get(index, ()))
    return replace(
        trace,
        ops=ops,
        storages=storages,
        resident=tuple(parameter.storage for parameter in parameters),
        parameters=parameters,
        facts={**trace.facts, MERGED_FACT: merged},
        modules=[module._replace(parameters=numbers_by_unit[index]) for index, module in enumerate(trace.modules)],
        calls=[Call(index, (), ()) for index in range(len(trace.modules))],
    )


def summary_of_loop(outline: Trace, workload: Workload, *, accumulates: bool) -> LoopSummary:
    """Summarize the loop that `workload`, which has no pipeline, runs around an outline."""
    if workload.mode == "train":
        workload = workload.replace(accumulate=_SAMPLE_ACCUMULATION if accumulates else 1)
    program = loop_of(replace(outline, workload=workload))
    passes = [part.ops for part in program.later_step if any(op.kernel is _WORK for op in part.ops)]
    kernels = []
    for stretch, ops in zip((FIRST, REPEATED, LAST)[-len(passes) :], passes, strict=True):
        kernels += _kernels_of(program, [op for op in ops if op.phase not in BACKWARD_PHASES], stretch)
        kernels += _kernels_of(program, [op for op in ops if op.phase in BACKWARD_PHASES], stretch + 1)
    others = [op for part in program.later_step if not any(part.ops is ops for ops in passes) for op in part.ops]
    return LoopSummary(kernels + _kernels_of(program, others, UPDATE), _bytes_of(program, passes))


def _kernels_of(program: Program, ops: list[Op], stretch: int) -> list[LoopKernel]:
    runs: defaultdict[tuple[Kernel, bool, bool], float] = defaultdict(float)
    read_later: set[int] = set()
    for op in reversed(ops):
        if op.kernel.trait != "marker":
            is_awaited = not read_later.isdisjoint(op.writes)
            runs[op.kernel, op.stream != "compute", is_awaited] += program.trace.repeats(op.phase)
        read_later.update(op.reads)
    return [LoopKernel(stretch, kernel, count, *waits) for (kernel, *waits), count in runs.items()]


def _bytes_of(program: Program, passes: list[list[Op]]) -> LoopBytes:
    """Follow the live bytes. The outline's temporaries are too large, but for the optimizer's, and do not count."""
    storages = program.trace.storages
    live = {storage: storages[storage].gpu_bytes for storage in program.trace.resident}
    at_starts: list[int] = []
    at_work: list[int] = []
    update_bytes = 0
    for part in (*program.first_step, *program.later_step):
        if any(part.ops is ops for ops in passes):
            at_starts.append(sum(live.values()))
            at_work.clear()
        for op in part.ops:
            for storage in op.allocates:
                if storages[storage].role != "temporary" or op.phase == "optimizer":
                    live[storage] = storages[storage].gpu_bytes
            if op.kernel is _WORK:
                at_work.append(sum(live.values()))
            elif op.phase == "optimizer":
                update_bytes = max(update_bytes, sum(live.values()))
            for storage in op.frees:
                live.pop(storage, None)
    resident_bytes = at_starts[-len(passes)]
    return LoopBytes(resident_bytes, at_starts[-1] - resident_bytes, min(at_work), update_bytes)
