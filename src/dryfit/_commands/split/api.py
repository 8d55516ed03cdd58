"""split and pipeline_schedule."""

import json
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from pydantic import BaseModel, Field, ValidationError

from dryfit._base.collector import collector_paused
from dryfit._base.errors import WorkloadError, first_problem
from dryfit._base.files import check_new_folder, write_atomically
from dryfit._commands.split import view  # noqa: F401  (importing registers the layout)
from dryfit._commands.split.answer import split_of
from dryfit._commands.split.fvcore_count import fvcore_flops
from dryfit._commands.split.placement import Placement
from dryfit._commands.split.regroup import regrouped
from dryfit._commands.split.result import Split
from dryfit._hardware.gpus import find_gpu
from dryfit._models.find_model import find_model
from dryfit._models.hub import fetch_weights
from dryfit._pipeline.balance import Measure
from dryfit._pipeline.chain import Chain
from dryfit._pipeline.pieces import Pieces
from dryfit._pipeline.pipeline import Pipeline
from dryfit._predict.session import Loss, ModelSession
from dryfit._report.output import Destination, check_destinations, write_output
from dryfit._workload.mesh import check_pipeline_options, mesh_of, resolved
from dryfit._workload.workload import Workload, WorkloadOptions, flag, parse_options

MAX_PARTS = 1024
_MOST_CUTS_BY_MEMORY = 2000  # its bounds prune less than the others', so the search grows as the square
_INFO_OPTIONS = ("seq", "at", "microbatches", "no_cache")


class _Options(BaseModel):
    parts: int | None = Field(default=None, ge=1, le=MAX_PARTS)
    by: Measure | None = None


def split(
    model: object,
    *,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    loss: Loss | None = None,
    parts: int | None = None,
    by: Measure | None = None,
    whole_blocks: bool = False,
    export: Destination = None,
    device_map: Destination = None,
    output: Destination = None,
    **workload: Unpack[WorkloadOptions],
) -> Split:
    """Cuts the model into `parts` pipeline stages, so that the heaviest is as light as it can be and each fits.

    `by` is "time" with a `gpu`, and else "flops". `gpu` may name a card for each stage, with commas. If no split fits,
    the result is the nearest, with `fits` False.
    """
    options = parse_options(_Options, {"parts": parts, "by": by})
    check_destinations(output, device_map, inputs=[model, workload.get("hardware")])
    given: dict[str, Any] = {name: value for name, value in workload.items() if value is not None}
    named = given.pop("gpu", ())
    cards = [name.strip() for name in (named.split(",") if isinstance(named, str) else named)]
    no_cache = given.pop("no_cache", None)
    asked, spec = parse_options(Workload, {"model": ""} | given), find_model(model)
    is_cut_already = spec.kind == "trace" and mesh_of(spec.content.workload).pipeline > 1
    if not is_cut_already or options.parts or len(cards) > 1 or given.keys() & {"at", "gpus", "parallel"}:
        given |= _pipeline_flags(asked, options.parts, len(cards))
    if spec.kind == "parts":
        unusable = {"gpu": cards, "export": export, "device_map": device_map} | dict(workload)
        for name, value in unusable.items():
            if value and name not in _INFO_OPTIONS:
                raise WorkloadError(f"An info.json has no model in it, so {flag(name)} cannot apply. Pass the model.")
        asked = parse_options(Workload, given | {"model": spec.name, "mode": "infer"})
        check_pipeline_options(asked)
        result = regrouped(spec.content, resolved(asked), options.by or "flops")
    else:
        session = ModelSession(
            spec, args, kwargs, loss, given | {"gpu": next(iter(cards), None), "no_cache": no_cache}, "infer", cards
        )
        if export is not None:
            _check_export(session, export)
        with collector_paused():
            pipeline = Pipeline(_chain(session, cards, whole_blocks or device_map is not None, options.by), options.by)
            result = split_of(pipeline)
        notes = [] if export is None else _export(session, pipeline, export)
        notes += [] if device_map is None else _write_device_map(pipeline, device_map)
        result = result.model_copy(update={"warnings": result.warnings + notes})
    write_output(output, result)
    return result


def _pipeline_flags(asked: Workload, parts: int | None, cards: int) -> dict[str, Any]:
    """The count of stages may come from --parts, the cards, --at, or the GPUs. GPUs left over hold replicas."""
    kinds = [kind for kind in (asked.parallel or "").lower().replace(" ", "").split(",") if kind]
    others = [kind for kind in kinds if not kind.startswith("pipeline")]
    counts = {"--parts": parts, "--gpu": cards if cards > 1 else None}
    if asked.at:
        counts["--at"] = -(-(len(asked.at) + 1) // (asked.chunks or 1 + (asked.schedule == "interleaved")))
    if any(kind.startswith("pipeline=") for kind in kinds) or (asked.gpus > 1 and not any(counts.values())):
        spelled = ",".join(kinds if others != kinds else ["pipeline", *kinds])
        counts["--parallel"] = mesh_of(asked.replace(parallel=spelled)).pipeline
    found = {name: count for name, count in counts.items() if count}
    if not found:
        raise WorkloadError("Say how many stages to make. Add --parts N, or --at with the modules to cut before.")
    if len(set(found.values())) > 1:
        listed = " and ".join(f"{name} gives {count}" for name, count in found.items())
        raise WorkloadError(f"The count of stages is unclear: {listed}. Make them agree.")
    stages = next(iter(found.values()))
    replicas = ["ddp"] if not others and asked.gpus > stages else []
    return {"parallel": ",".join([f"pipeline={stages}", *others, *replicas])}


def _chain(session: ModelSession, cards: list[str], whole_blocks: bool, by: Measure | None) -> Chain:
    workloads = [session.workload.replace(gpu=find_gpu(name, session.gpus).id) for name in cards] or [session.workload]
    traces = {workload: session.trace(workload) for workload in workloads}
    row = [(traces[workload], session.gpu(workload)) for workload in workloads]
    row *= mesh_of(session.workload).pipeline // len(row)
    return Chain(row, whole_blocks=whole_blocks, most_cuts=_MOST_CUTS_BY_MEMORY if by == "memory" else math.inf)


def _write_device_map(pipeline: Pipeline, path: str | os.PathLike[str]) -> list[str]:
    mapping, moved = Placement(pipeline).device_map()
    write_atomically(path, json.dumps(mapping, indent=2) + "\n")
    reason = "to the GPU of the weight that it shares, since accelerate keeps one copy of a tied weight"
    return [f"The device map moves {name} {reason}" for name in moved[:3]]


def _check_export(session: ModelSession, folder: str | os.PathLike[str]) -> None:
    """Before any work."""
    check_new_folder(folder, "--export")
    workload = session.workload
    if session.saved is not None:
        raise WorkloadError("A saved trace has no weights to export. Pass the model itself.")
    for name in ("lora", "quant"):
        if getattr(workload, name):
            raise WorkloadError(f"--export writes the model as it is, without {flag(name)}. Drop one of them.")


def _export(session: ModelSession, pipeline: Pipeline, folder: str | os.PathLike[str]) -> list[str]:
    from dryfit._commands.split.export import export_parts

    asked = session.workload
    stored = asked.precision if asked.precision in ("fp16", "bf16", "fp32") else None
    plain = asked.model_dump(include={"model", "batch", "seq", "image", "input", "attention", "channels_last"})
    workload = Workload(**plain, mode="infer", precision=stored)
    trace = session.trace(workload)
    numbers = {module.name: index for index, module in enumerate(trace.modules)}
    flops = fvcore_flops(Pieces(trace, [numbers[name] for name in pipeline.cuts]))
    workload = trace.workload.replace(precision=stored)
    spec = session.spec
    if spec.checkpoint and not Path(spec.checkpoint).is_absolute():  # a repository, and no folder
        spec = replace(spec, checkpoint=str(fetch_weights(spec.checkpoint)))
    return export_parts(spec, workload, pipeline.cuts, flops, Path(folder))


def pipeline_schedule(
    model: Any,
    split: Split | Mapping[str, Any],
    *,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    loss: Callable[[Any, Any], Any] | None = None,
    group: Any = None,
    device: Any = None,
) -> Any:
    """This rank's torch.distributed.pipelining schedule for a split, or for a split's JSON. Call it on every rank.

    `args` and `kwargs` are one micro-batch, whose shapes are then fixed. `loss(output, target)` gets the model's main
    output; without it the schedule runs forward only. The schedule's `step` also sums the gradients of tied weights,
    and its `parameters()` are this rank's, for the optimizer. They are the model's own, and move to `device`.
    """
    from dryfit._runtime.pipeline import schedule_for

    try:
        chosen = Split.model_validate(split)
    except ValidationError as error:
        raise WorkloadError(f"That is no split ({first_problem(error)}). Pass what dryfit.split returns.") from None
    return schedule_for(model, chosen.cuts, chosen.workload, args, kwargs, loss, group, device)
