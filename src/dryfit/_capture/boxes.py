"""The geometry of tensor pieces. A box is a range of indices on each axis, and a piece is the elements in a box."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Box = tuple[range, ...]

MAX_PIECE_ELEMENTS = 2**20


def whole(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def is_large(box: Box) -> bool:
    return math.prod(shape_of(box)) > MAX_PIECE_ELEMENTS


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(indices.start, indices.stop) for indices in box)


def with_axis(box: Box, axis: int, indices: range) -> Box:
    return (*box[:axis], indices, *box[axis + 1 :])


def longest_axis(box: Box) -> int:
    return max(range(len(box)), key=lambda axis: len(box[axis]))


def halves(box: Box, axis: int) -> tuple[Box, Box]:
    middle = len(box[axis]) // 2
    return with_axis(box, axis, box[axis][:middle]), with_axis(box, axis, box[axis][middle:])


def small_boxes(box: Box, *, in_order: bool = False) -> Iterator[Box]:
    """Cover a box with boxes that are not large. With `in_order`, their elements come in row-major order."""
    if is_large(box):
        axis = next(axis for axis, indices in enumerate(box) if len(indices) > 1) if in_order else longest_axis(box)
        for half in halves(box, axis):
            yield from small_boxes(half, in_order=in_order)
    else:
        yield box


def last_small_box(box: Box) -> Box:
    """Return a box that is not large, and that reaches the end of every axis."""
    while is_large(box):
        box = halves(box, longest_axis(box))[1]
    return box


def without_repeats(pieces: Sequence[Tensor], kept_axis: int | None = None) -> list[Tensor]:
    """Cut to length 1 each axis along which all the pieces only repeat themselves, as expanded tensors do."""
    cuts = [
        slice(1)
        if axis != kept_axis and all(p.stride(axis) == 0 or p.shape[axis] == 1 for p in pieces)
        else slice(None)
        for axis in range(pieces[0].dim())
    ]
    return [piece[tuple(cuts)] for piece in pieces]


class TensorLayout(NamedTuple):
    """A tensor's shape, strides, offset and dtype, which locate its elements in a storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorLayout":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    def over(self, storage: torch.UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, self.offset, self.shape, self.strides)

    def narrowed(self, box: Box) -> "TensorLayout":
        skipped = sum(indices.start * stride for indices, stride in zip(box, self.strides, strict=True))
        return TensorLayout(shape_of(box), self.strides, self.offset + skipped, self.dtype)

    def axes_outermost_first(self) -> list[int]:
        """Return the axes that move through the storage, which a broadcast axis or one of length 1 does not."""
        moving = [axis for axis, size in enumerate(self.shape) if size > 1 and self.strides[axis]]
        return sorted(moving, key=lambda axis: -self.strides[axis])

    def fills(self, storage_bytes: int) -> bool:
        """Return whether each element of the storage is exactly one element of the tensor."""
        covered = 1
        for axis in reversed(self.axes_outermost_first()):
            if self.strides[axis] != covered:
                return False
            covered *= self.shape[axis]
        return covered == math.prod(self.shape) and covered * self.dtype.itemsize == storage_bytes


def matching_box(base: TensorLayout, view: TensorLayout) -> tuple[Box, dict[int, int]] | None:
    """Find a view in the tensor that fills its storage: return its box there, and the base's axis for each of its own.

    That succeeds for slices, permutations and broadcasts, and gives None for a view that merges or splits axes.
    """
    box = [range(index, index + 1) for index in _index_at(base, view.offset)]
    unused = {base.strides[axis]: axis for axis in base.axes_outermost_first()}
    base_axes = {}
    for axis in view.axes_outermost_first():
        base_axis = unused.pop(view.strides[axis], None)
        if base_axis is None or box[base_axis].start + view.shape[axis] > base.shape[base_axis]:
            return None
        box[base_axis] = range(box[base_axis].start, box[base_axis].start + view.shape[axis])
        base_axes[axis] = base_axis
    return tuple(box), base_axes


def enclosing_box(base: TensorLayout, view: TensorLayout) -> Box:
    """Return the smallest box of `base` that is one unbroken stretch of the storage and holds all of the view."""
    last_offset = view.offset + sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
    first, last = _index_at(base, view.offset), _index_at(base, last_offset)
    box = whole(base.shape)
    for axis in base.axes_outermost_first():
        box = with_axis(box, axis, range(first[axis], last[axis] + 1))
        if first[axis] != last[axis]:
            break
    return box


def _index_at(base: TensorLayout, offset: int) -> list[int]:
    return [offset // stride % size if size > 1 else 0 for size, stride in zip(base.shape, base.strides, strict=True)]
