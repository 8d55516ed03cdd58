"""Chooses the dynamic axes of exported parts, and the inputs that they are traced and checked with."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from dryfit._runtime.graph_parts import NO_LIMIT, FlatModel, GraphPart
from dryfit._workload.workload import Workload

_TRACED_LENGTH = 16
_ANY_SIZE = range(1, NO_LIMIT + 1)
_NOTED_LIMIT = 2**16  # a higher limit on a size is not worth a warning


def free_axes(tensor: Tensor) -> range:
    """Return the axes that may vary: only the batch of an image, and every axis of any other tensor."""
    return range(1 if tensor.dim() > 3 else tensor.dim())


def _resized(tensor: Tensor, sizes: dict[int, int]) -> Tensor:
    for axis, size in sizes.items():
        tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
    return tensor


def traced_inputs(flat: FlatModel) -> tuple[Tensor, ...]:
    """Return the inputs to export with. torch.export fixes any axis of size 1, so batch and length are enlarged."""
    example = flat.example()
    batch = next((len(tensor) for tensor in example if tensor.dim()), 1)
    is_text = all(tensor.dim() == 2 and not tensor.is_floating_point() for tensor in example)
    length = {1: _TRACED_LENGTH} if is_text and example[0].shape[1] == 1 else {}
    return tuple(_resized(t, {0: max(batch, 2)} | length) if t.shape[:1] == (batch,) else t for t in example)


def _varying_axes(fake: Any, part: GraphPart) -> dict[int, range]:
    """Return each dynamic axis with its allowed sizes. A number crosses a cut as an empty tensor's length."""
    names = map(str, fake.shape if isinstance(fake, Tensor) else (fake,))
    return {axis: part.limits.get(name, _ANY_SIZE) for axis, name in enumerate(names) if not name.isdecimal()}


def dynamic_shapes(part: GraphPart) -> tuple[dict[int, Any], ...]:
    """Return the part's dynamic axes in the form that torch.export takes."""
    return tuple({axis: _dim(sizes) for axis, sizes in _varying_axes(fake, part).items()} for fake in part.inputs)


def _dim(sizes: range) -> Any:
    return Dim.AUTO(min=sizes[0] if sizes[0] > 1 else None, max=sizes[-1] if sizes[-1] < NO_LIMIT else None)


def with_other_sizes(example: Sequence[Tensor], first: GraphPart) -> tuple[Tensor, ...]:
    """Resize the inputs' dynamic axes. Sizes keep their remainder by 8, for models that need a multiple."""

    def other(size: int, allowed: range) -> int:
        return next((near for near in (size % 8 + 8, size % 8, size + 8) if near != size and near in allowed), size)

    return tuple(
        _resized(tensor, {axis: other(tensor.shape[axis], sizes) for axis, sizes in _varying_axes(fake, first).items()})
        for tensor, fake in zip(example, first.inputs, strict=True)
    )


def size_warnings(main: Tensor, first: GraphPart, workload: Workload) -> list[str]:
    axes = _varying_axes(first.inputs[0], first)
    if workload.seq and main.dim() > 1 and 1 not in axes:
        return [f"The model does not export with a free length, so the parts take only {main.shape[1]} tokens"]
    return [
        f"The model's path depends on axis {axis} of its input, so the parts take only sizes from {sizes[0]}"
        + (f" to {sizes[-1]}" if sizes[-1] < NO_LIMIT else " up")
        for axis, sizes in axes.items()
        if sizes[0] > 1 or sizes[-1] < _NOTED_LIMIT
    ]
