"""Resizes a caller's own inputs to another batch, keeping the sizes that depend on each other in step."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from dryfit._capture import boxes
from dryfit._capture.boxes import Box
from dryfit._capture.nested import copy_with_tensors, packed_sequences, tensors_outside_caches
from dryfit._capture.values import PieceMemo, View, define, is_inexact, view_of

# How sizes that equal the batch are read: an N x N input may be one row a sample, a graph's adjacency, or a mask.
Reading = Literal["first axis", "every axis", "not squares"]
_INDEX_DTYPES = (torch.int64, torch.int32)


class Resized(NamedTuple):
    inputs: Any
    assumptions: list[str]
    warnings: list[str]


def batch_of(inputs: Any) -> int:
    """Return the batch of the caller's inputs: the first axis of the first tensor, or a PackedSequence's sequences."""
    if packed := packed_sequences(inputs):
        return int(packed[0].batch_sizes[0])
    return next((len(tensor) for tensor in tensors_outside_caches(inputs) if tensor.dim()), 1) or 1


def with_batch(inputs: Any, batch: int, reading: Reading) -> Resized:
    """Return the inputs at another batch. A tensor that may follow the batch, and is left as it is, gets a warning."""
    own_batch, packed = batch_of(inputs), packed_sequences(inputs)
    inside_packed = {id(tensor) for sequence in packed for tensor in sequence}
    tensors = [tensor for tensor in tensors_outside_caches(inputs) if tensor.dim() and id(tensor) not in inside_packed]
    edge_counts = set(_edge_counts(tensors, own_batch))
    axes = {id(tensor): _batch_axes(tensor, own_batch, edge_counts, reading) for tensor in tensors}
    if tensors and not packed:
        axes[id(tensors[0])] = [0]

    def resized(tensor: Tensor) -> Tensor:
        needs_gradient = tensor.requires_grad
        for axis in axes.get(id(tensor), ()):
            tensor = _stretched(tensor, axis, max(tensor.shape[axis] * batch // own_batch, 1))
        return tensor.requires_grad_(needs_gradient) if tensor.is_leaf else tensor

    memo = {id(sequence): _packed_with_batch(sequence, batch) for sequence in packed}
    assumptions = [f"The inputs' first axis, of size {own_batch}, is taken as the batch and resized to {batch}"]
    if packed:
        assumptions = [f"The {own_batch} packed sequences are repeated or thinned to {batch}"]
    if others := [
        tensor for tensor in tensors if axes[id(tensor)] and (len(tensor), axes[id(tensor)]) != (own_batch, [0])
    ]:
        assumptions.append(f"Inputs of {_shapes(others)} are resized in proportion, as they seem to follow the batch")
    warnings = []
    # A mask or a table of positions has the sizes of one sample, and so does not follow the batch.
    sample_sizes = {size for tensor in tensors if axes[id(tensor)] for size in tensor.shape[1:]}
    fixed = [tensor for tensor in tensors if not axes[id(tensor)] and tensor.numel() > 1]
    if kept := [tensor for tensor in fixed if next(size for size in tensor.shape if size > 1) not in sample_sizes]:
        warnings.append(
            f"Inputs of {_shapes(kept)} have no batch axis, and were not resized. If they grow with the batch, the "
            "figures are wrong: give inputs of the real size instead of --batch"
        )
    return Resized(copy_with_tensors(inputs, resized, memo), assumptions, warnings)


def _shapes(tensors: list[Tensor]) -> str:
    return ", ".join(dict.fromkeys("x".join(map(str, tensor.shape)) for tensor in tensors))


def _edge_counts(tensors: list[Tensor], nodes: int) -> Iterator[int]:
    """Yield the length of each list of a graph's edges: pairs of indices into the first axis, as 2 x E or E x 2."""
    for tensor in tensors:
        is_pairs = tensor.dim() == 2 and 2 in tensor.shape and tensor.dtype in _INDEX_DTYPES and tensor.numel()
        if is_pairs and len(tensor) != nodes and (tensor.is_meta or 0 <= tensor.min() <= tensor.max() < nodes):
            yield tensor.numel() // 2


def _batch_axes(tensor: Tensor, own_batch: int, edge_counts: set[int], reading: Reading) -> list[int]:
    shape = tensor.shape
    if reading == "not squares" and shape == (own_batch, own_batch):
        return []
    if reading == "every axis":  # flattened labels are a multiple of the batch
        return [axis for axis, size in enumerate(shape) if size == own_batch] or [0] * (len(tensor) % own_batch == 0)
    if shape[0] == own_batch or shape[0] in edge_counts:
        return [0]
    if tensor.dim() == 2 and shape[1] in edge_counts and not is_inexact(tensor.dtype):
        return [1]
    # An RNN's state is layers x batch x width, and some models' positions are axes x batch x tokens.
    return [1] if tensor.dim() == 3 and shape[1] == own_batch and (own_batch > 1 or shape[0] > 1) else []


def _packed_with_batch(packed: PackedSequence, batch: int) -> PackedSequence:
    own_batch = int(packed.batch_sizes[0])
    batch_sizes = -(-packed.batch_sizes * batch // own_batch)
    order = None if packed.sorted_indices is None else torch.arange(batch, device="cpu")
    return PackedSequence(_stretched(packed.data, 0, int(batch_sizes.sum())), batch_sizes, order, order)


def _stretched(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Return a meta tensor with this size along an axis. Each slice repeats in place, so sorted lengths stay sorted."""
    own_size = tensor.shape[axis]
    resized = torch.empty(*tensor.shape[:axis], size, *tensor.shape[axis + 1 :], dtype=tensor.dtype, device="meta")

    def originals(rows: range) -> Tensor:
        return torch.arange(rows.start, rows.stop, device="cpu") * own_size // size

    def piece(box: Box, operands: Sequence[View], memo: PieceMemo) -> Tensor:
        rows = originals(box[axis])
        first, last = int(rows[0]), int(rows[-1])
        source = operands[0].piece(boxes.with_axis(box, axis, range(first, last + 1)), memo)
        return source if first == last else source.index_select(axis, rows - first)

    if view := view_of(tensor, snapshot=False):
        define(
            resized, lambda operands: operands[0].index_select(axis, originals(range(size))), [view], piece_rule=piece
        )
    return resized
