"""The functions `split` and `pipeline_schedule`."""

import json
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Unpack

from pydantic import Field, ValidationError

from dryfit._base.collector import collector_paused
from dryfit._base.errors import WorkloadError, first_problem
from dryfit._base.files import write_atomically
from dryfit._base.folders import check_new_folder
from dryfit._commands.split import view  # noqa: F401  (importing registers the layout)
from dryfit._commands.split.answer import split_of
from dryfit._commands.split.fvcore_count import fvcore_flops
from dryfit._commands.split.placement import Placement
from dryfit._commands.split.regroup import regrouped
from dryfit._commands.split.result import Split
from dryfit._console.command import command
from dryfit._console.shared_options import OUTPUT, Output
from dryfit._hardware.gpus import find_gpu
from dryfit._models.adapter_base import unmerged_adapter
from dryfit._models.find_model import find_model
from dryfit._models.hub import fetch_weights
from dryfit._pipeline.balance import BalanceMetric
from dryfit._pipeline.chain import Chain
from dryfit._pipeline.pieces import Pieces
from dryfit._pipeline.pipeline import Pipeline
from dryfit._predict.session import Loss, ModelSession
from dryfit._report.output import Destination, check_destinations, write_output
from dryfit._trainer_configs.loading import has_pipeline
from dryfit._workload.consumer import FIRST_RELEASE_OPTIONS, MEDIA_OPTIONS, PREDICTED_OPTIONS, Consumer
from dryfit._workload.keywords import WorkloadOptions
from dryfit._workload.mesh import mesh_of, parse_degrees, resolved
from dryfit._workload.option import Option, flag
from dryfit._workload.precision import uniform_precision
from dryfit._workload.request import given_options, request_of
from dryfit._workload.workload import Workload

MAX_PARTS = 1024
_MOST_CUTS_BY_MEMORY = 2000  # its bounds prune less than the others', so the search grows as the square
_INFO_OPTIONS = ("seq", "at", "microbatches", "no_cache")
_SPLIT = Consumer("split", honours=PREDICTED_OPTIONS - {"objective"}, default_mode="infer")
_EXPORT = Consumer(
    "--export",
    honours=MEDIA_OPTIONS | FIRST_RELEASE_OPTIONS - {"lora", "lora_targets", "quant"},
    why_not="it writes the model as it is",
)


@command(_SPLIT)
def split(
    model: object,
    *,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    loss: Loss | None = None,
    parts: Annotated[int | None, Field(ge=1, le=MAX_PARTS), Option("How many stages.")] = None,
    by: Annotated[BalanceMetric | None, Option("What to balance.", default="time with --gpu, else flops")] = None,
    whole_blocks: Annotated[bool, Option("Never cut inside a repeated block.")] = False,
    export: Annotated[
        Destination, Option("Write 0.pt2, 1.pt2, ... and info.json, with real weights.", metavar="DIR", group=OUTPUT)
    ] = None,
    device_map: Annotated[
        Destination, Option("Write a map for from_pretrained. Blocks then stay whole.", metavar="FILE", group=OUTPUT)
    ] = None,
    output: Output = None,
    **workload: Unpack[WorkloadOptions],
) -> Split:
    """Cut the model into `parts` pipeline stages, minimizing the largest stage while each fits its GPU.

    `gpu` may name a GPU for each stage, with commas. If no split fits, the result is the nearest, with `fits` False.
    """
    check_destinations(output, device_map, inputs=[model, workload.get("hardware")])
    named = workload.get("gpu")
    gpu_names = [name.strip() for name in (named.split(",") if isinstance(named, str) else named or ())]
    given = given_options({**workload, "gpu": None, "no_cache": None})
    spec = find_model(model, given.get("revision"))
    is_cut_already = spec.kind == "trace" and mesh_of(spec.content.workload).pipeline > 1
    is_cut_already = is_cut_already or has_pipeline(spec)
    if not is_cut_already or parts or len(gpu_names) > 1 or given.keys() & {"at", "gpus", "parallel"}:
        given |= _pipeline_flags(given, parts, len(gpu_names))
    if spec.kind == "parts":
        unusable = {"gpu": gpu_names, "export": export, "device_map": device_map} | dict(workload)
        for name, value in unusable.items():
            if value and name not in _INFO_OPTIONS:
                raise WorkloadError(f"An info.json has no model in it, so {flag(name)} cannot apply. Pass the model.")
        request = request_of(_SPLIT, Workload(model=spec.name, mode="infer"), given)
        result = regrouped(spec.content, resolved(request.workload), by or "flops")
        notes = ["--whole-blocks was ignored: an info.json is cut only between its parts"] if whole_blocks else []
        result = result.model_copy(update={"warnings": [*request.warnings, *notes, *result.warnings]})
    else:
        given |= {"gpu": next(iter(gpu_names), None), "no_cache": workload.get("no_cache")}
        session = ModelSession(spec, args, kwargs, loss, given, _SPLIT, gpu_names)
        check_destinations(output, device_map, inputs=session.files)
        if export is not None:
            _check_export(session, export)
        with collector_paused():
            pipeline = Pipeline(_chain(session, gpu_names, whole_blocks or device_map is not None, by), by)
            result = split_of(pipeline)
        notes = [] if export is None else _export(session, pipeline, export)
        notes += [] if device_map is None else _write_device_map(pipeline, device_map)
        result = session.with_warnings(result.model_copy(update={"warnings": result.warnings + notes}))
    write_output(output, result)
    return result


def _pipeline_flags(given: Mapping[str, Any], parts: int | None, named_gpus: int) -> dict[str, Any]:
    """Return --parallel with the count of stages, which --parts, --gpu, --at or --gpus gives.

    GPUs that are left over hold replicas.
    """
    asked = Workload(model="").replace(**given)
    degrees = parse_degrees(asked.parallel) if asked.parallel else {}
    others = [f"{kind}={degree}" if degree else kind for kind, degree in degrees.items() if kind != "pipeline"]
    counts = {"--parts": parts, "--gpu": named_gpus if named_gpus > 1 else None, "--parallel": degrees.get("pipeline")}
    if asked.at:
        chunks = asked.chunks or (2 if asked.schedule == "interleaved" else 1)
        counts["--at"] = math.ceil((len(asked.at) + 1) / chunks)
    if asked.gpus > 1 and not any(counts.values()):
        counts["--gpus"] = mesh_of(asked.replace(parallel=",".join(["pipeline", *others]))).pipeline
    found = {name: count for name, count in counts.items() if count}
    if not found:
        raise WorkloadError("Say how many stages to make. Add --parts N, or --at with the modules to cut before.")
    if len(set(found.values())) > 1:
        listed = " and ".join(f"{name} gives {count}" for name, count in found.items())
        raise WorkloadError(f"The count of stages is unclear: {listed}. Make them agree.")
    stages = next(iter(found.values()))
    if given.get("gpus", stages) < stages:
        raise WorkloadError(f"{stages} stages need {stages} GPUs, and --gpus is {asked.gpus}. Make them agree.")
    replicas = ["ddp"] if not others and asked.gpus > stages else []
    return {"parallel": ",".join([f"pipeline={stages}", *others, *replicas])}


def _chain(session: ModelSession, gpu_names: list[str], whole_blocks: bool, by: BalanceMetric | None) -> Chain:
    workloads = [session.workload.replace(gpu=find_gpu(name, session.gpus).id) for name in gpu_names] or [
        session.workload
    ]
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
    """Refuse an export that cannot be made, before any work."""
    check_new_folder(folder, "--export")
    if session.saved is not None:
        raise WorkloadError("A saved trace has no weights to export. Pass the model itself.")
    _EXPORT.check(session.workload)


def _export(session: ModelSession, pipeline: Pipeline, folder: str | os.PathLike[str]) -> list[str]:
    from dryfit._commands.split.export import export_parts

    if session.is_adapter:
        raise unmerged_adapter(session.spec.name, "--export")
    asked = session.workload
    stored = asked.precision if asked.precision == uniform_precision(asked.dtypes.parameter) else None
    inputs = {"batch", "seq", "image", "input", *MEDIA_OPTIONS}
    plain = asked.model_dump(include={"model", *inputs, "attention", "channels_last"})
    workload = Workload(**plain, mode="infer", precision=stored)
    trace = session.trace(workload)
    numbers = {module.name: index for index, module in enumerate(trace.modules)}
    flops = fvcore_flops(Pieces(trace, [numbers[name] for name in pipeline.cuts]))
    workload = trace.workload.replace(precision=stored)
    spec = session.spec
    if spec.checkpoint and not Path(spec.checkpoint).is_absolute():  # a repository, and no folder
        spec = replace(spec, checkpoint=str(fetch_weights(spec.checkpoint, spec.commit)))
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
    """Return this rank's torch.distributed.pipelining schedule for a split or its JSON. Call it on every rank.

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
