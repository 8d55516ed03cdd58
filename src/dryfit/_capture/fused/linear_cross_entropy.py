"""The cross-entropies that include the head's product, so that the logits of all tokens never exist at once.

Their products are recorded as ordinary ones, so FLOPs, quantization and placements need no rules of their own.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dryfit._capture.assumptions import Assumed
from dryfit._capture.fused.cross_entropy import differentiate, score
from dryfit._capture.fused.products import add_product, product_dtype
from dryfit._capture.scans.recording import Gradients
from dryfit._capture.traced_gpu import TRACED_GPU

_MAX_TILES = 512  # each adds ops to the trace, which would otherwise grow with the batch

# Given a chunk's logits and labels, it returns the rows' losses and the logits' gradient.
ChunkLoss = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Tile(NamedTuple):
    """The logits that exist at once, and whether backward sums its gradients in fp32."""

    tokens: int
    classes: int
    sums_in_fp32: bool = False


TRL_TILE = Tile(4096, 32768, sums_in_fp32=True)
# Cut cross-entropy keeps its blocks in the SMs. One small tile stands for them, which adds 32 MiB in 16 bits.
CUT_TILE = Tile(4096, 4096)


def liger_chunk_tokens(tokens: int, weight: Tensor) -> int:
    """Return the rows whose logits are about as large as all the hidden states, rounded up to a power of two."""
    classes, width = weight.shape
    return min(tokens, 1 << (math.ceil(tokens / math.ceil(classes / width)) - 1).bit_length())


def overwriting(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Liger's loss of a chunk."""
    return score(logits, labels, leaves_gradient=True), logits


def in_fp32(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The ops of a plain cross-entropy and of its backward, which torchtitan runs on each chunk."""
    log_probs = logits.float().log_softmax(-1)
    losses = torch.nn.functional.nll_loss(log_probs, labels, reduction="none")
    gradient = torch.ops.aten.nll_loss_backward(losses, log_probs, labels, None, 0, -100, losses.new_zeros(()))
    gradient = torch.ops.aten._log_softmax_backward_data(gradient, log_probs, -1, torch.float32)
    del log_probs
    return losses, gradient.to(logits.dtype)


def _logits(states: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    logits = states.to(dtype) @ weight.to(dtype).t()
    return logits if bias is None else logits.add_(bias)


def _zeroed_gradients(ctx: Any, operands: Gradients, dtype: torch.dtype | None = None) -> Gradients:
    wanted = zip(operands, ctx.needs_input_grad, strict=False)
    return tuple(torch.zeros_like(own, dtype=dtype) if needs and own is not None else None for own, needs in wanted)


class GradientsInForward(torch.autograd.Function):
    """Returns the summed loss. Each chunk of tokens is differentiated at once, and only the gradients are kept."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, tokens: int, loss: ChunkLoss
    ) -> Tensor:
        dtype, losses = product_dtype(states), []
        for_states, for_weight, for_bias = gradients = _zeroed_gradients(ctx, (states, weight, bias))
        for start in range(0, len(states), tokens):
            rows = slice(start, start + tokens)
            own, gradient = loss(_logits(states[rows], weight, bias, dtype), labels[rows])
            losses.append(own.sum())
            if for_states is not None:
                for_states[rows].add_(gradient @ weight.to(dtype))
            if for_weight is not None:
                add_product(for_weight, gradient.t(), states[rows].to(dtype))
            if for_bias is not None:
                for_bias.add_(gradient.sum(0))
            del gradient
        ctx.save_for_backward(*gradients)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> Gradients:
        scaled = (None if gradient is None else gradient.mul_(scale).detach() for gradient in ctx.saved_tensors)
        return *scaled, None, None, None


class InTiles(torch.autograd.Function):
    """Returns each row's loss. Forward keeps a number for each row, and backward computes every tile again."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, tile: Tile) -> Tensor:
        ctx.dtype, ctx.sums_in_fp32 = product_dtype(states), tile.sums_in_fp32
        ctx.tiles = _tiles(len(states), len(weight), tile)
        losses = states.new_zeros(len(states), dtype=torch.float32)
        for rows, classes in ctx.tiles:
            offsets = None if bias is None else bias[classes]
            losses[rows].add_(score(_logits(states[rows], weight[classes], offsets, ctx.dtype), labels[rows]))
        ctx.save_for_backward(states, weight, bias, labels)
        return losses

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Gradients:
        states, weight, bias, labels = ctx.saved_tensors
        operands = (states, weight, bias)
        sums = _zeroed_gradients(ctx, operands, torch.float32 if ctx.sums_in_fp32 else None)
        for_states, for_weight, for_bias = sums
        for rows, classes in ctx.tiles:
            left, right = states[rows].to(ctx.dtype), weight[classes].to(ctx.dtype)
            tile = _logits(left, right, None if bias is None else bias[classes], ctx.dtype)
            differentiate(tile, labels[rows], into=tile)
            if for_states is not None:
                for_states[rows].add_(tile @ right)  # apart, so that a sharded vocabulary is summed only once
            if for_weight is not None:
                add_product(for_weight[classes], tile.t(), left)
            if for_bias is not None:
                for_bias[classes].add_(tile.sum(0))
            if (rows, classes) != ctx.tiles[-1]:  # the real buffer serves every tile, and outlives the casts below
                del tile
            del left, right
        pairs = zip(sums, operands, strict=True)
        return *(None if total is None else total.to(operand.dtype) for total, operand in pairs), None, None


def _tiles(tokens: int, classes: int, tile: Tile) -> list[tuple[slice, slice]]:
    """Return the rows and the classes of each tile."""
    columns = range(0, classes, tile.classes)
    height = max(tile.tokens, math.ceil(tokens / max(_MAX_TILES // len(columns), 1)))
    if height > tile.tokens:
        TRACED_GPU.get().log.assume(Assumed.LARGER_CHUNKS)
    rows = range(0, tokens, height)
    return [(slice(top, top + height), slice(left, left + tile.classes)) for top in rows for left in columns]
