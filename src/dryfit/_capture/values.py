"""Lazy values: what a meta tensor would hold, computed on the CPU only if the model reads it.

Each storage carries a Cell. The cell has a Recipe when the storage's content follows from inputs, constants and
assumptions alone. A recipe never changes its meaning, so writing to a storage gives it a new one.

A small storage is computed whole, once. A large one, such as a batch's token ids, is computed a piece at a time and
never kept, so that real memory does not grow with the batch.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from dryfit._capture import boxes
from dryfit._capture.assumptions import Assumed
from dryfit._capture.boxes import Box, TensorLayout

_CELL = "dryfit_cell"
_MAX_PIECEWISE_DEPTH = 120  # pieces are computed by recursion, which takes a few frames for each op

# The pieces computed so far for one box of a result, since several ops may use one operand.
PieceMemo = dict[tuple["Recipe", Box], Tensor]
# Computes one box of a tensor from its operands. The result need only broadcast to the box's shape.
PieceRule = Callable[[Box, Sequence["View"], PieceMemo], Tensor]


class Owner(Protocol):
    def freed(self, storage: int) -> None: ...


class Cell:
    """The tracing state of one storage.

    It lives exactly as long as the storage, and tells its owner when it is freed.
    """

    __slots__ = ("device", "floor", "owner", "recipe", "storage")

    def __init__(self) -> None:
        self.owner: Owner | None = None
        self.storage = -1
        self.device: torch.device | None = None  # what a script takes it to be on, if that is not just the GPU
        self.recipe: Recipe | None = None
        self.floor = 0.0  # the least that an unknown content can be, after a clamp

    def __del__(self) -> None:
        if self.owner is not None:
            self.owner.freed(self.storage)


def existing_cell(tensor: Tensor) -> Cell | None:
    """Return the tensor's cell if it has one. Unlike `cell_of`, this leaves no mark on a tensor of the caller's."""
    return tensor.untyped_storage().__dict__.get(_CELL)


def cell_of(tensor: Tensor) -> Cell:
    return cell_in(tensor.untyped_storage())


def cell_in(storage: torch.UntypedStorage) -> Cell:
    # torch keeps a storage's Python object, and so its attributes, for as long as the storage lives.
    attributes = storage.__dict__
    cell: Cell | None = attributes.get(_CELL)
    if cell is None:
        cell = attributes[_CELL] = Cell()
    return cell


def is_unknown(tensor: Tensor) -> bool:
    return tensor.is_meta and cell_of(tensor).recipe is None


def recipe_depth(tensor: Tensor) -> int:
    """Return the length of the longest chain of ops that reading the tensor would run."""
    recipe = cell_of(tensor).recipe if tensor.is_meta else None
    return 0 if recipe is None else recipe.depth


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


class Piecewise(NamedTuple):
    """A rule that computes any box of the tensor that fills a storage."""

    layout: TensorLayout
    rule: PieceRule

    @classmethod
    def of(cls, tensor: Tensor, rule: PieceRule | None) -> "Piecewise | None":
        if rule is None:
            return None
        layout = TensorLayout.of(tensor)
        return cls(layout, rule) if layout.fills(tensor.untyped_storage().nbytes()) else None


class Recipe:
    """A deferred computation of one storage's bytes. An `in_place` one starts from an operand's whole storage."""

    __slots__ = ("assumed", "compute", "content", "depth", "in_place", "operands", "piecewise")

    def __init__(
        self,
        compute: Callable[[list[Tensor]], torch.UntypedStorage],
        operands: Sequence["View"] = (),
        assumed: frozenset[Assumed] = frozenset(),
        piecewise: Piecewise | None = None,
        *,
        in_place: bool = False,
    ) -> None:
        self.compute = compute
        self.operands = operands
        self.piecewise = piecewise
        self.in_place = in_place
        self.assumed: frozenset[Assumed] = assumed.union(*(operand.recipe.assumed for operand in operands))
        self.content: torch.UntypedStorage | None = None
        self.depth: int = 1 + max((operand.recipe.depth for operand in operands), default=0)  # 0 once it is computed

    def evaluate(self) -> torch.UntypedStorage:
        """Compute the whole storage, and keep it."""
        pending = [self]  # a stack, because a recipe can be thousands of ops deep
        while pending:
            recipe = pending[-1]
            missing = [operand.recipe for operand in recipe.operands if recipe._must_wait_for(operand)]
            if missing:
                pending.extend(missing)
                continue
            if recipe.content is None:
                recipe.content = recipe._compute_storage()
                recipe.operands, recipe.depth = (), 0
            pending.pop()
        assert self.content is not None
        return self.content

    def _must_wait_for(self, operand: "View") -> bool:
        can_take_pieces = self.piecewise is not None or not (self.in_place or operand.is_large)
        return operand.recipe.content is None and not (can_take_pieces and operand.is_piecewise)

    def _compute_storage(self) -> torch.UntypedStorage:
        if self.piecewise is None or not any(operand.is_piecewise for operand in self.operands):
            return self.compute([operand.evaluate() for operand in self.operands])
        layout, rule = self.piecewise
        content = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="cpu")
        for box in boxes.small_boxes(boxes.whole(layout.shape)):
            content[boxes.slices(box)].copy_(rule(box, self.operands, {}))
        return content.untyped_storage()


class View(NamedTuple):
    """A known tensor's value at one moment. Results may share memory with a recipe, so copy them before writing."""

    recipe: Recipe
    layout: TensorLayout

    @property
    def box(self) -> Box:
        return boxes.whole(self.layout.shape)

    @property
    def is_large(self) -> bool:
        return math.prod(self.layout.shape) > boxes.MAX_PIECE_ELEMENTS

    @property
    def is_piecewise(self) -> bool:
        """Whether its storage is too large to compute whole, and need not be."""
        recipe = self.recipe
        if recipe.piecewise is None or recipe.content is not None or recipe.depth > _MAX_PIECEWISE_DEPTH:
            return False
        base = recipe.piecewise.layout
        return base.dtype == self.layout.dtype and math.prod(base.shape) > boxes.MAX_PIECE_ELEMENTS

    def evaluate(self) -> Tensor:
        if self.is_large or not self.is_piecewise:
            return self.layout.over(self.recipe.evaluate())
        return self.piece(self.box, {}).contiguous()

    def piece(self, box: Box, memo: PieceMemo) -> Tensor:
        """Compute the elements in a box. Axes along which they repeat may come back expanded, with a stride of 0."""
        wanted = self.layout.narrowed(box)
        if not all(wanted.shape):
            return torch.empty(wanted.shape, dtype=wanted.dtype, device="cpu")
        if not self.is_piecewise:
            return wanted.over(self.recipe.evaluate())
        assert self.recipe.piecewise is not None
        base = self.recipe.piecewise.layout
        if match := boxes.matching_box(base, wanted):
            base_box, base_axes = match
            source = self._base_piece(base_box, memo)
            strides = [source.stride(base_axes[axis]) if axis in base_axes else 0 for axis in range(len(box))]
            return source.as_strided(wanted.shape, strides)
        base_box = boxes.enclosing_box(base, wanted)
        if math.prod(boxes.shape_of(base_box)) > 2 * boxes.MAX_PIECE_ELEMENTS:
            axis = wanted.axes_outermost_first()[0]
            return torch.cat([self.piece(half, {}) for half in boxes.halves(box, axis)], axis)
        source = self._base_piece(base_box, memo)
        (distinct,) = boxes.without_repeats([source])
        if distinct.numel() == 1:
            return distinct.reshape(()).expand(wanted.shape)
        stretch = torch.empty_strided(source.shape, base.strides, dtype=base.dtype, device="cpu").copy_(source)
        return stretch.as_strided(wanted.shape, wanted.strides, wanted.offset - base.narrowed(base_box).offset)

    def _base_piece(self, box: Box, memo: PieceMemo) -> Tensor:
        if (self.recipe, box) not in memo:
            assert self.recipe.piecewise is not None
            layout, rule = self.recipe.piecewise
            (distinct,) = boxes.without_repeats([rule(box, self.recipe.operands, memo)])
            memo[self.recipe, box] = distinct.to(layout.dtype).expand(boxes.shape_of(box))
        return memo[self.recipe, box]


def view_of(tensor: Tensor, *, snapshot: bool = True) -> View | None:
    """Return the tensor's present content, or None if it is unknown. `snapshot` copies a real one, which may change."""
    if tensor.is_meta:
        cell = existing_cell(tensor)
        return None if cell is None or cell.recipe is None else View(cell.recipe, TensorLayout.of(tensor))
    kept = tensor.detach().clone() if snapshot else tensor.detach()
    return View(Recipe(lambda _: kept.untyped_storage().cpu()), TensorLayout.of(kept))


def define(
    tensor: Tensor,
    compute: Callable[[list[Tensor]], Any],
    operands: Sequence[View] = (),
    assumed: frozenset[Assumed] = frozenset(),
    piece_rule: PieceRule | None = None,
) -> None:
    """Set a new meta tensor's lazy value to `compute(operands)`, which returns a tensor or a number."""
    layout, nbytes = TensorLayout.of(tensor), tensor.untyped_storage().nbytes()

    def fill(evaluated: list[Tensor]) -> torch.UntypedStorage:
        storage = torch.zeros(nbytes, dtype=torch.uint8, device="cpu").untyped_storage()
        layout.over(storage).copy_(torch.as_tensor(compute(evaluated), device="cpu"))
        return storage

    cell_of(tensor).recipe = Recipe(fill, operands, assumed, Piecewise.of(tensor, piece_rule))


def define_constant(tensor: Tensor, content: Any, assumed: frozenset[Assumed] = frozenset()) -> None:
    """Set a new meta tensor's lazy value to a number, or to a real tensor that broadcasts to its shape."""
    shape = tuple(tensor.shape)

    def piece(box: Box, *_: Any) -> Tensor:
        return torch.as_tensor(content, device="cpu").expand(shape)[boxes.slices(box)]

    define(tensor, lambda _: content, (), assumed, piece if tensor.numel() > boxes.MAX_PIECE_ELEMENTS else None)


def meta_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
