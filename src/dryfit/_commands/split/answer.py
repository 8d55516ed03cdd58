"""Converts a predicted pipeline to the result of `split`."""

import numpy as np

from dryfit._commands.split.placement import Placement
from dryfit._commands.split.result import Split, Stage, imbalance_of
from dryfit._estimate.speed import step_figures
from dryfit._pipeline.pipeline import Pipeline
from dryfit._pipeline.timetable import MAX_SLOTS, slots_of
from dryfit._results.base import basis_of

_WARNED_GAP = 0.02


def split_of(pipeline: Pipeline) -> Split:
    chain, modules = pipeline.chain, Placement(pipeline).modules_by_chunk()
    stages = [_stage(pipeline, number, modules) for number in range(chain.schedule.stages)]
    spread, doubts = pipeline.spread
    cards = (
        ",".join(card.gpu.id for card in chain.stage_costs)
        if len({card.gpu for card in chain.stage_costs}) > 1
        else None
    )
    timetable = slots_of(chain.schedule, pipeline.action_end_seconds, pipeline.seconds)
    assumptions = [*chain.stage_costs[0].undivided.trace.assumptions, *pipeline.assumptions()]
    if chain.workload.gpu is None:
        assumptions.append(f"Without --gpu, times and kernels are those of the {chain.stage_costs[0].gpu.name}")
    if chain.whole_blocks and not chain.workload.at:
        assumptions.append("Only cuts that keep the repeated blocks whole were tried")
    if not timetable:
        assumptions.append(f"The timetable is left out, since it has more than {MAX_SLOTS:,} entries")
    return Split(
        workload=chain.workload.replace(at=tuple(pipeline.cuts), gpu=cards or chain.workload.gpu),
        assumptions=assumptions,
        warnings=[*_warnings(pipeline), *doubts],
        basis=basis_of(
            counted=("params", "forward_flops", "backward_flops", "output_bytes"),
            predicted=("seconds", "peak_bytes", "peak_reserved_bytes", "fits", "step_seconds", "bubble", "timetable"),
        ),
        by=pipeline.by,
        cuts=pipeline.cuts,
        split_spec=dict.fromkeys(pipeline.cuts, "BEGINNING"),
        imbalance=imbalance_of([stage.weight(pipeline.by) for stage in stages]),
        optimality_gap=None if chain.workload.at else pipeline.partition.gap,
        fits=None if chain.workload.gpu is None else all(stage.fits for stage in stages),
        **step_figures(pipeline.step_seconds, spread, pipeline.samples_per_step),
        bubble=pipeline.bubble,
        stages=stages,
        timetable=timetable,
    )


def _stage(pipeline: Pipeline, number: int, modules: list[list[str]]) -> Stage:
    chain, footprint = pipeline.chain, pipeline.footprints[number]
    own, card = slice(number, None, chain.schedule.stages), chain.stage_costs[number]
    starts, ends = np.array([(chunk.start, chunk.stop) for chunk in pipeline.chunks[own]]).T
    forward_flops, backward_flops = (int((total[ends] - total[starts]).sum()) for total in chain.flops)
    traffic, has_gpu = chain.stage_costs[0].traffic, chain.workload.gpu is not None
    returned_bytes = traffic.returned_bytes if chain.pieces.count in ends else 0
    return Stage(
        gpu=card.gpu.id if has_gpu else None,
        modules=[name for chunk in modules[own] for name in chunk],
        params=int(chain.params.between(starts, ends).sum()),
        forward_flops=forward_flops,
        backward_flops=backward_flops,
        seconds=sum(pipeline.seconds[0][own]) + sum(pipeline.seconds[1][own]),
        peak_bytes=footprint.peak_allocated_bytes,
        peak_reserved_bytes=footprint.peak_reserved_bytes,
        fits=footprint.fits if has_gpu else None,
        output_bytes=int(traffic.forward_bytes[ends].sum()) + returned_bytes,
    )


def _warnings(pipeline: Pipeline) -> list[str]:
    workload, warnings = pipeline.chain.workload, []
    overfull = [(f.peak_reserved_bytes - f.capacity_bytes, n) for n, f in enumerate(pipeline.footprints) if not f.fits]
    if overfull and workload.gpu is not None:
        excess, stage = max(overfull)
        verdict = "This split does not fit" if workload.at else "No split into this many parts fits. In the nearest"
        relief = "--checkpointing" if workload.mode == "train" and not workload.checkpointing else "a smaller --batch"
        warnings.append(
            f"{verdict}, stage {stage} is {excess / 2**30:.3g} GiB over its GPU. Try more --parts or {relief}; "
            "`dryfit memory --parallel pipeline` estimates what would help"
        )
    elif pipeline.partition.gap > _WARNED_GAP:
        warnings.append(f"Not every cut was replayed, and the best may be up to {pipeline.partition.gap:.0%} lighter")
    if workload.mode == "infer" and workload.schedule not in (None, "1f1b"):
        warnings.append("There is no backward in inference, which is split's default. For training add --mode train")
    return warnings
