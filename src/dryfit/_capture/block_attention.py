"""Stands in for torch's attention kernels that skip blocks: `flex_attention`, and `varlen_attn` on packed sequences."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dryfit._capture import torch_private
from dryfit._capture.assumptions import Assumed
from dryfit._capture.autocast import cast_for_matmul
from dryfit._capture.reads import read
from dryfit._capture.traced_gpu import TRACED_GPU
from dryfit._capture.values import recipe_depth

_MAX_EVALUATED_PAIRS = 2**26  # a mask made on the GPU is evaluated for every query and key, on this machine
_STORED_MASK_DEPTH = 2  # a real tensor, and its twin on the meta device

_LIBRARY = torch.library.Library("dryfit", "FRAGMENT")
_SIZES = "int pairs, float visited_share"  # of queries and keys in one head; the share of them that no mask skips
_LIBRARY.define(f"block_attention(Tensor query, Tensor key, Tensor value, {_SIZES}) -> (Tensor, Tensor)")
_LIBRARY.define(
    "block_attention_backward(Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor out, Tensor logsumexp, "
    f"{_SIZES}) -> (Tensor, Tensor, Tensor)"
)


def _outputs(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows, has_same_width = query.shape[:-1], value.shape[-1] == query.shape[-1]
    output = torch.empty_like(query) if has_same_width else query.new_empty(*rows, value.shape[-1])
    return output, query.new_empty(rows, dtype=torch.float32)


_LIBRARY.impl("block_attention", _outputs, "Meta")
_LIBRARY.impl("block_attention_backward", lambda _, *operands: tuple(map(torch.empty_like, operands[:3])), "Meta")


class _BlockAttention(torch.autograd.Function):
    """The fused kernel. `score` stands for the modified scores, through which a learned bias gets its gradient."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, score: Tensor | None, *sizes: float) -> Any:
        output, logsumexp = torch.ops.dryfit.block_attention(query, key, value, *sizes)
        ctx.save_for_backward(query, key, value, output, logsumexp, score)
        ctx.sizes = sizes
        return output, logsumexp

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        *operands, score = ctx.saved_tensors
        gradients = torch.ops.dryfit.block_attention_backward(gradient, *operands, *ctx.sizes)
        return *gradients, torch.empty_like(score) if ctx.needs_input_grad[3] else None, None, None


def _flex(
    real: Any, query: Tensor, key: Tensor, value: Tensor, score_mod: Callable[..., Tensor], mask: Any, *rest: Any
) -> Any:
    if not query.is_meta:
        return real(query, key, value, score_mod, mask, *rest)
    gpu = TRACED_GPU.get()
    query, key, value = cast_for_matmul((query, key, value))
    with torch.autocast("cuda", enabled=False):
        if not (gpu.is_compiled or torch_private.is_under_compile()):
            gpu.log.assume(Assumed.UNFUSED_FLEX)
            operands = (query, key, value, score_mod, mask, *rest)
            return checkpoint(torch_private.unfused_flex_attention, *operands, use_reentrant=False)  # as its backward
        score = None
        if torch.is_grad_enabled():
            index = query.new_zeros(1, dtype=torch.int32)
            score = score_mod(query.new_empty(1, dtype=torch.float32), index, index, index, index)
        pairs = query.shape[-2] * key.shape[-2]
        output, logsumexp = _BlockAttention.apply(query, key, value, score, pairs, _visited_share(mask))
    return output, logsumexp, logsumexp


def _visited_share(mask: tuple[Any, ...]) -> float:
    """Return the share of a BlockMask's blocks that are computed, given its `as_tuple()`."""
    queries, keys, partial_counts, indices, full_counts = mask[:5]
    log = TRACED_GPU.get().log
    if indices.shape[-2:].numel() == 1:
        return 1.0
    with torch_private.without_function_modes(), torch_private.unrecorded():
        pairs = math.prod(indices.shape[:-2]) * queries * keys
        if recipe_depth(partial_counts) > _STORED_MASK_DEPTH and pairs > _MAX_EVALUATED_PAIRS:
            log.assume(Assumed.UNREAD_BLOCK_MASK)
            return 1.0
        visited = sum(int(read(log, counts).sum()) for counts in (partial_counts, full_counts) if counts is not None)
    return float(min(visited / indices.numel(), 1))


def _varlen(real: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    query_ends, key_ends, _, longest_key, is_causal = rest[:5]
    if not query.is_meta or key.dim() != 3 or key_ends is None:  # a paged cache has four axes
        return real(query, key, value, *rest)
    return *packed_attention(query, key, value, query_ends, key_ends, longest_key, is_causal), None


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, query_ends: Tensor, key_ends: Tensor, longest_key: int, is_causal: bool
) -> tuple[Tensor, Tensor]:
    """Return the output and the logsumexp of sequences that lie end to end."""
    log = TRACED_GPU.get().log
    with torch_private.without_function_modes(), torch_private.unrecorded():
        pairs = int((read(log, query_ends).long().diff() * read(log, key_ends).long().diff()).sum())
    heads_first = (operand.transpose(0, 1)[None] for operand in (query, key, value))
    pairs = pairs or len(query) * longest_key  # the lengths are unknown
    output, logsumexp = _BlockAttention.apply(*heads_first, None, pairs, 0.5 if is_causal else 1.0)
    return output.squeeze(0).transpose(0, 1), logsumexp.squeeze(0)


def block_attention_on_meta() -> AbstractContextManager[None]:
    return torch_private.replacing_block_attention(_flex, _varlen)
