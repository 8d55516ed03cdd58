"""Exports a model's parts as torch.export programs with an info.json, after checking that they reproduce its output."""

import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from dryfit._base.errors import DryfitError, ModelError, summarize
from dryfit._base.folders import staged_folder
from dryfit._capture.isolation import isolated
from dryfit._capture.sources.load import load_source
from dryfit._commands.split import free_sizes
from dryfit._models.model_spec import ModelSpec
from dryfit._models.parts_info import PartsInfo
from dryfit._models.sentence_folder import transformer_in
from dryfit._runtime.graph_parts import FlatModel, GraphPart, cut_into_parts
from dryfit._runtime.real_model import materialized, require_weights
from dryfit._workload.workload import Workload

_TIMED_RUNS = range(3, 16)  # as many as fit the time below
_TIMING_SECONDS = 3.0


def export_parts(spec: ModelSpec, workload: Workload, cuts: Sequence[str], flops: list[int], folder: Path) -> list[str]:
    """Export, check, time and write the parts. Return warnings."""
    warnings = []
    with isolated():
        source = load_source(spec, workload.image, "own")
        require_weights(source.model, spec.name)
        if spec.kind not in ("module", "factory") and transformer_in(spec).checkpoint is None:
            warnings.append(
                f"{spec.name} comes without weights, so the parts hold random ones. Load yours in a factory"
            )
        warnings += [note for note in (*source.assumptions, *source.warnings) if "random" in note]
        with materialized(source, workload, torch.device("cpu"), copies_weights=False) as example, torch.no_grad():
            flat = FlatModel(source.model, example.args, example.kwargs)
            try:
                parts, programs = _programs(flat, cuts, is_dynamic=True)
                warnings += free_sizes.size_warnings(flat.example()[0], parts[0], workload)
            except ModelError:
                parts, programs = _programs(flat, cuts, is_dynamic=False)
                warnings.append("The model does not export with free sizes, so the parts take only the traced shapes")
            shapes, times = _measured(programs, parts, flat.example())
            params = [sum(parameter.numel() for parameter in part.module.parameters()) for part in parts]
            _write(folder, programs, PartsInfo(shapes=shapes, flops=list(flops), times=times, params=params))
    if len(parts[0].inputs) > 1:
        warnings.append(f"The model has {len(parts[0].inputs)} input tensors, and part 0 takes them all, in order")
    return warnings


def _programs(
    flat: FlatModel, cuts: Sequence[str], *, is_dynamic: bool
) -> tuple[list[GraphPart], list[ExportedProgram]]:
    inputs = free_sizes.traced_inputs(flat) if is_dynamic else flat.example()
    free = tuple(dict.fromkeys(free_sizes.free_axes(tensor), Dim.AUTO) for tensor in inputs) if is_dynamic else None
    parts, programs = cut_into_parts(flat, inputs, cuts, free), []
    try:
        for part in parts:
            programs.append(torch.export.export(part.module, inputs, dynamic_shapes=free_sizes.dynamic_shapes(part)))
            programs[-1].example_inputs = None  # they would be stored as a pickle, and can be large
            inputs = tuple(output.clone() for output in part.module(*inputs))  # export takes one tensor for one input
        _check(flat, programs, flat.example())
        if is_dynamic:
            _check(flat, programs, free_sizes.with_other_sizes(flat.example(), parts[0]))
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(
            f"Part {len(programs)} does not export ({summarize(error)}). Try other cuts, with --at."
        ) from error
    return parts, programs


def _check(flat: FlatModel, programs: list[ExportedProgram], inputs: tuple[Tensor, ...]) -> None:
    expected, values = flat(*(tensor.clone() for tensor in inputs)), tuple(tensor.clone() for tensor in inputs)
    for program in programs:
        values = program.module()(*values)
    for got, wanted in zip(values, expected, strict=True):
        tolerance = torch.finfo(wanted.dtype).eps ** 0.5 * 4 if wanted.is_floating_point() else 0
        scale = wanted.double().nan_to_num(0, 0, 0).abs().max().item() if wanted.numel() else 0
        if got.shape != wanted.shape or not torch.allclose(got, wanted, 0, tolerance * scale, equal_nan=True):
            raise ModelError(
                "The exported parts do not give the model's output, so nothing was written. "
                "Check that the model draws no random numbers in eval mode."
            )


def _measured(
    programs: list[ExportedProgram], parts: list[GraphPart], inputs: tuple[Tensor, ...]
) -> tuple[list[list[int]], list[float]]:
    """Return the main tensors' shapes and each part's median seconds. Whole passes are timed, to even out drift."""
    modules, fakes = [program.module() for program in programs], [parts[0].inputs, *(part.outputs for part in parts)]
    timings: list[list[float]] = [[] for _ in modules]
    began = time.perf_counter()
    for run in range(_TIMED_RUNS.stop):
        values, shapes = tuple(tensor.clone() for tensor in inputs), [inputs[0].shape]
        for module, seconds in zip(modules, timings, strict=True):
            start = time.perf_counter()
            values = module(*values)
            seconds.append(time.perf_counter() - start)
            shapes.append(values[0].shape)
        if run >= _TIMED_RUNS.start and time.perf_counter() - began > _TIMING_SECONDS:
            break
    batch = {str(size) for size in fakes[0][0].shape[:1]}
    listed = [
        [
            size if str(symbol).isdecimal() or str(symbol) in batch else 0
            for size, symbol in zip(shape, fake[0].shape, strict=True)
        ]
        for shape, fake in zip(shapes, fakes, strict=True)
    ]
    return listed, [statistics.median(seconds[1:]) for seconds in timings]


def _write(folder: Path, programs: list[ExportedProgram], info: PartsInfo) -> None:
    with staged_folder(folder) as partial:
        for number, program in enumerate(programs):
            try:
                torch.export.save(program, partial / f"{number}.pt2")
            except RuntimeError as error:  # as torch's writer reports a full disk
                raise DryfitError(f"Cannot write {folder} ({summarize(error)}). Choose another place.") from error
        (partial / "info.json").write_text(info.model_dump_json(indent=2) + "\n")
