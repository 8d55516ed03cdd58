"""Writes a model's parts as torch.export programs, with info.json, once they are seen to give the model's output."""

import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from dryfit._capture.session import isolated
from dryfit._capture.sources.load import load_source
from dryfit._record.errors import DryfitError, ModelError, summarize
from dryfit._record.files import new_folder
from dryfit._record.model_spec import ModelSpec
from dryfit._record.parts_info import PartsInfo
from dryfit._record.workload import Workload
from dryfit._runtime.graph_parts import NO_LIMIT, Flat, Part, cut_into_parts
from dryfit._runtime.real_model import made_real, require_weights

_TIMED_RUNS = range(3, 16)  # as many as fit the time below
_TIMING_SECONDS = 3.0
_TRACED_LENGTH = 16
_ANY_SIZE = range(1, NO_LIMIT + 1)
_NOTED_LIMIT = 2**16


def export_parts(spec: ModelSpec, workload: Workload, cuts: Sequence[str], flops: list[int], folder: Path) -> list[str]:
    """Returns warnings."""
    warnings = []
    with isolated():
        source = load_source(spec, workload.image, "own")
        require_weights(source.model, spec.name)
        if spec.kind not in ("module", "factory") and spec.checkpoint is None:
            warnings.append(
                f"{spec.name} comes without weights, so the parts hold random ones. Load yours in a factory"
            )
        warnings += [note for note in source.assumptions if "random" in note]
        with made_real(source, workload, torch.device("cpu"), copies_weights=False) as example, torch.no_grad():
            flat = Flat(source.model, example.args, example.kwargs)
            try:
                parts, programs = _programs(flat, cuts, is_dynamic=True)
                warnings += _size_warnings(flat.example()[0], parts[0], workload)
            except ModelError:
                parts, programs = _programs(flat, cuts, is_dynamic=False)
                warnings.append("The model does not export with free sizes, so the parts take only the traced shapes")
            shapes, times = _measured(programs, parts, flat.example())
            params = [sum(parameter.numel() for parameter in part.module.parameters()) for part in parts]
            _write(folder, programs, PartsInfo(shapes=shapes, flops=list(flops), times=times, params=params))
    if len(parts[0].inputs) > 1:
        warnings.append(f"The model has {len(parts[0].inputs)} input tensors, and part 0 takes them all, in order")
    return warnings


def _free_axes(tensor: Tensor) -> range:
    """An image keeps its size. Of other tensors, any axis that the model does not fix may vary."""
    return range(1 if tensor.dim() > 3 else tensor.dim())


def _resized(tensor: Tensor, sizes: dict[int, int]) -> Tensor:
    for axis, size in sizes.items():
        tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
    return tensor


def _traced_inputs(flat: Flat) -> tuple[Tensor, ...]:
    """torch.export fixes an axis of size 1, so the batch is 2. Long rows of tokens would only cost time."""
    example = flat.example()
    batch = next((len(tensor) for tensor in example if tensor.dim()), 1)
    is_text = all(tensor.dim() == 2 and not tensor.is_floating_point() for tensor in example)
    length = {1: _TRACED_LENGTH} if is_text and example[0].shape[1] == 1 else {}
    return tuple(_resized(t, {0: max(batch, 2)} | length) if t.shape[:1] == (batch,) else t for t in example)


def _programs(flat: Flat, cuts: Sequence[str], *, is_dynamic: bool) -> tuple[list[Part], list[ExportedProgram]]:
    inputs = _traced_inputs(flat) if is_dynamic else flat.example()
    free = tuple(dict.fromkeys(_free_axes(tensor), Dim.AUTO) for tensor in inputs) if is_dynamic else None
    parts, programs = cut_into_parts(flat, inputs, cuts, free), []
    try:
        for part in parts:
            varying = tuple(_varying_axes(fake, part) for fake in part.inputs)
            shapes = tuple({axis: _dim(sizes) for axis, sizes in axes.items()} for axes in varying)
            programs.append(torch.export.export(part.module, inputs, dynamic_shapes=shapes))
            programs[-1].example_inputs = None  # they would be stored as a pickle, and can be large
            inputs = tuple(output.clone() for output in part.module(*inputs))  # export takes one tensor for one input
        _check(flat, programs, flat.example())
        if is_dynamic:
            _check(flat, programs, _with_other_sizes(flat.example(), parts[0]))
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(
            f"Part {len(programs)} does not export ({summarize(error)}). Try other cuts, with --at."
        ) from error
    return parts, programs


def _varying_axes(fake: Any, part: Part) -> dict[int, range]:
    """With the sizes that each may take. A number crosses a cut as the length of an empty tensor."""
    names = map(str, fake.shape if isinstance(fake, Tensor) else (fake,))
    return {axis: part.limits.get(name, _ANY_SIZE) for axis, name in enumerate(names) if not name.isdecimal()}


def _dim(sizes: range) -> Any:
    return Dim.AUTO(min=sizes[0] if sizes[0] > 1 else None, max=sizes[-1] if sizes[-1] < NO_LIMIT else None)


def _with_other_sizes(example: Sequence[Tensor], first: Part) -> tuple[Tensor, ...]:
    """Sizes keep their remainder by 8, for a model that needs a multiple of something."""

    def other(size: int, allowed: range) -> int:
        return next((near for near in (size % 8 + 8, size % 8, size + 8) if near != size and near in allowed), size)

    return tuple(
        _resized(tensor, {axis: other(tensor.shape[axis], sizes) for axis, sizes in _varying_axes(fake, first).items()})
        for tensor, fake in zip(example, first.inputs, strict=True)
    )


def _size_warnings(main: Tensor, first: Part, workload: Workload) -> list[str]:
    axes = _varying_axes(first.inputs[0], first)
    if workload.seq and main.dim() > 1 and 1 not in axes:
        return [f"The model does not export with a free length, so the parts take only {main.shape[1]} tokens"]
    return [
        f"The model's path depends on axis {axis} of its input, so the parts take only sizes from {sizes[0]}"
        + (f" to {sizes[-1]}" if sizes[-1] < NO_LIMIT else " up")
        for axis, sizes in axes.items()
        if sizes[0] > 1 or sizes[-1] < _NOTED_LIMIT
    ]


def _check(flat: Flat, programs: list[ExportedProgram], inputs: tuple[Tensor, ...]) -> None:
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
    programs: list[ExportedProgram], parts: list[Part], inputs: tuple[Tensor, ...]
) -> tuple[list[list[int]], list[float]]:
    """The main tensors' shapes, and each part's median seconds. Whole passes are timed, so drift hits all alike."""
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
    with new_folder(folder) as partial:
        for number, program in enumerate(programs):
            try:
                torch.export.save(program, partial / f"{number}.pt2")
            except RuntimeError as error:  # as torch's writer reports a full disk
                raise DryfitError(f"Cannot write {folder} ({summarize(error)}). Choose another place.") from error
        (partial / "info.json").write_text(info.model_dump_json(indent=2) + "\n")
