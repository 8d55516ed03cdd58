"""Builds the result of a dry run from its record."""

from collections import defaultdict
from itertools import groupby
from typing import Any

from dryfit._commands.memory.breakdown import replayed
from dryfit._commands.memory.result import TimelinePoint
from dryfit._commands.memory.timelines import downsampled
from dryfit._commands.run import source_lines
from dryfit._commands.run.estimate import ScriptEstimate
from dryfit._commands.run.launch import Recorded
from dryfit._commands.run.result import DryRun, GrowingLine
from dryfit._report import units
from dryfit._results.base import basis_of
from dryfit._transform.compiling.compiled import EAGER_MEMORY

_TIMES = ("step_seconds", "step_seconds_low", "step_seconds_high", "bound", "seconds_by_phase")


def run_of(recorded: Recorded, estimate: ScriptEstimate) -> DryRun:
    record, steps = recorded.record, estimate.steps
    memory, at_peak, step_peak_bytes = replayed(
        estimate.program, estimate.gpu, max(steps, 1), expandable=estimate.expandable
    )
    speed, headroom = estimate.speed(estimate.steady), memory.headroom_bytes or 0
    held = source_lines.held_lines(estimate.trace, record, at_peak)
    growing = source_lines.growing_lines(record, estimate.growth_by_line) if estimate.growth_by_line else []
    syncs, branches = source_lines.syncs_in(record, estimate.steady), source_lines.branches_of(record)
    figures: dict[str, Any] = {
        **speed.model_dump(include=set(_TIMES)),
        "fits": memory.fits and estimate.outlasts_growth(headroom),
        "startup_seconds": estimate.startup and estimate.speed(estimate.startup).step_seconds,
        "startup_peak_allocated_bytes": step_peak_bytes[1] if steps > 1 else None,
        "steady_peak_allocated_bytes": max(step_peak_bytes[step] for step in range(2, steps + 1))
        if steps > 1
        else None,
        "growth_bytes_per_step": estimate.growth_by_line.total(),
        "out_of_memory_step": estimate.out_of_memory_step(headroom),
        "lines": held,
    }
    warnings = [
        *_growth_warnings(figures, growing),
        *_ending_warnings(recorded),
        *unit_warnings(estimate),
        *([EAGER_MEMORY] if estimate.trace.workload.compile else []),
        *memory.warnings,
        *speed.warnings,
    ]
    notes = {
        "warnings": list(dict.fromkeys(warnings)),
        "assumptions": list(
            dict.fromkeys(
                [
                    *estimate.gpu.correction_notes,
                    *_assumptions(recorded),
                    *memory.assumptions,
                    *speed.assumptions[len(estimate.trace.assumptions) + 1 :],
                ]
            )
        ),
        "basis": memory.basis | basis_of(counted=("params", "trainable_params", "steps"), predicted=figures),
    }
    shared = {name: value for name, value in memory if name not in ("format", "weights_by_module")}
    return DryRun(
        **shared | figures | notes | {"steps": steps, "timeline": _thinned(memory.timeline)},
        argv=recorded.job.argv,
        rank=recorded.job.rank,
        params=record.params,
        trainable_params=record.trainable_params,
        growing_lines=growing,
        syncs=syncs,
        branches=branches,
        would_write=recorded.would_write,
        skipped_commands=recorded.skipped_commands,
        on_gpus=[],
        sources=source_lines.sources_of([*held, *growing, *syncs, *branches]),
    )


def unit_warnings(estimate: ScriptEstimate) -> list[str]:
    if estimate.trace.workload.compute_dtype == "bfloat16" and not estimate.gpu.bf16_tflops:
        return [f"The {estimate.gpu.name} has no bf16 units, so it is far slower than predicted, or fails. Use fp16"]
    return []


def _thinned(timeline: list[TimelinePoint]) -> list[TimelinePoint]:
    """Return about a thousand points of each step, since an evaluation or an accumulation may have very many."""
    steps: defaultdict[int, list[TimelinePoint]] = defaultdict(list)
    for (step, phase), run in groupby(timeline, lambda point: (point.step, point.phase)):
        first, *others = run
        # An optimizer has a point for each of its ops, and the built-in one has about three.
        steps[step] += (
            [first, max(others[:-1], key=_height), others[-1]]
            if len(others) > 2 and phase == "optimizer"
            else [first, *others]
        )
    return [
        points[index]
        for points in steps.values()
        for index in sorted({*downsampled(list(map(_height, points))), len(points) - 1})
    ]


def _height(point: TimelinePoint) -> int:
    return point.allocated_bytes + (point.event == "peak")


def _growth_warnings(figures: dict[str, Any], growing: list[GrowingLine]) -> list[str]:
    if not figures["growth_bytes_per_step"]:
        return []
    text = f"Memory grows by {units.size(figures['growth_bytes_per_step'])} a step"
    if step := figures["out_of_memory_step"]:
        text += f", and runs out at step {step:,} unless the script lets go of it first"
    if growing:
        first = growing[0]
        does = f"keeps it in `{first.variable}`" if first.variable else "makes what is kept"
        text += f". {first.file}:{first.line} {does}"
    return [text]


def _ending_warnings(recorded: Recorded) -> list[str]:
    steps, ending = len(recorded.record.step_ends), recorded.record.ending
    warnings = []
    if ending == "timeout":
        warnings.append(f"The time limit stopped the script after {units.plural(steps, 'step')}. Raise --timeout")
    if steps == 1:
        warnings.append("Only one step ran. A later one may need more, since it starts with the optimizer's state")
    if not steps and recorded.trace.workload.mode == "train":
        warnings.append("The script runs backward, but no step that updates weights was found, so it is reported whole")
    return warnings


def _assumptions(recorded: Recorded) -> list[str]:
    notes = ["Times are of the GPU's work and of launching it, without data loading or the script's own Python"]
    if recorded.record.ending == "steps":
        steps = units.plural(len(recorded.record.step_ends), "step")
        notes.append(
            f"The script was stopped after {steps}. A later evaluation or a longer batch may need more: "
            "--through-epoch and --steps go further"
        )
    return notes
