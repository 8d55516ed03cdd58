"""Lazy values: what a meta tensor would hold, computed on the CPU only if the model reads it.

Each storage carries a Cell. The cell has a Value when the storage's content follows from inputs, constants and
assumptions alone. A Value is an immutable recipe, so writing to a storage gives it a new one.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from dryfit._capture.assumptions import Assumed

_CELL = "dryfit_cell"


class Owner(Protocol):
    def freed(self, storage: int) -> None: ...


class Cell:
    """Lives exactly as long as its storage, and tells its owner when that ends."""

    __slots__ = ("floor", "owner", "storage", "value")

    def __init__(self) -> None:
        self.owner: Owner | None = None
        self.storage = -1
        self.value: Value | None = None
        self.floor = 0.0  # of an unknown content that was clamped

    def __del__(self) -> None:
        if self.owner is not None:
            self.owner.freed(self.storage)


def existing_cell(tensor: torch.Tensor) -> Cell | None:
    """Unlike `cell_of`, this leaves no mark on a tensor of the caller's."""
    return tensor.untyped_storage().__dict__.get(_CELL)


def cell_of(tensor: torch.Tensor) -> Cell:
    # torch keeps a storage's Python object, and so its attributes, for as long as the storage lives.
    attributes = tensor.untyped_storage().__dict__
    cell: Cell | None = attributes.get(_CELL)
    if cell is None:
        cell = attributes[_CELL] = Cell()
    return cell


def is_unknown(tensor: torch.Tensor) -> bool:
    return tensor.is_meta and cell_of(tensor).value is None


def recipe_depth(tensor: torch.Tensor) -> int:
    """The longest chain of ops that reading the tensor would run."""
    value = cell_of(tensor).value if tensor.is_meta else None
    return 0 if value is None else value.depth


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, self.offset, self.shape, self.strides)


class Value:
    """A recipe for the bytes of one storage."""

    __slots__ = ("assumed", "compute", "content", "depth", "operands")

    def __init__(
        self,
        compute: Callable[[list[torch.Tensor]], torch.UntypedStorage],
        operands: Sequence["View"] = (),
        assumed: frozenset[Assumed] = frozenset(),
    ) -> None:
        self.compute = compute
        self.operands = operands
        self.assumed: frozenset[Assumed] = assumed.union(*(operand.value.assumed for operand in operands))
        self.content: torch.UntypedStorage | None = None
        self.depth: int = 1 + max((operand.value.depth for operand in operands), default=0)  # 0 once it is computed


class View(NamedTuple):
    """A known tensor at one moment."""

    value: Value
    layout: Layout

    def evaluate(self) -> torch.Tensor:
        """The result shares memory with the cache: copy it before handing it to the model."""
        pending = [self.value]  # a stack, because a recipe can be thousands of ops deep
        while pending:
            value = pending[-1]
            missing = [operand.value for operand in value.operands if operand.value.content is None]
            if missing:
                pending.extend(missing)
                continue
            if value.content is None:
                value.content = value.compute([operand.evaluate() for operand in value.operands])
                value.operands, value.depth = (), 0
            pending.pop()
        assert self.value.content is not None
        return self.layout.over(self.value.content)


def view_of(tensor: torch.Tensor, *, snapshot: bool = True) -> View | None:
    """None when the content is unknown. A real tensor is copied unless it is sure not to change."""
    if tensor.is_meta:
        cell = existing_cell(tensor)
        return None if cell is None or cell.value is None else View(cell.value, Layout.of(tensor))
    kept = tensor.detach().clone() if snapshot else tensor.detach()
    return View(Value(lambda _: kept.untyped_storage().cpu()), Layout.of(kept))


def define(
    tensor: torch.Tensor,
    compute: Callable[[list[torch.Tensor]], Any],
    operands: Sequence[View] = (),
    assumed: frozenset[Assumed] = frozenset(),
) -> None:
    """Says what a new meta tensor holds: whatever `compute` makes of the operands, a tensor or a number."""
    layout, nbytes = Layout.of(tensor), tensor.untyped_storage().nbytes()

    def fill(evaluated: list[torch.Tensor]) -> torch.UntypedStorage:
        storage = torch.zeros(nbytes, dtype=torch.uint8, device="cpu").untyped_storage()
        layout.over(storage).copy_(torch.as_tensor(compute(evaluated), device="cpu"))
        return storage

    cell_of(tensor).value = Value(fill, operands, assumed)


def meta_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
