"""Scans for which transformers has no kernel, only a Python loop. Each is one op with the loop's memory and work."""

import math
from typing import Any

import torch
from torch import Tensor

from dryfit._capture.scans.recording import Gradients, blank, blank_like, blanks_like, record


class _GatedRecurrence(torch.autograd.Function):
    """RecurrentGemma's loop over the tokens: state = gate * state + x, in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, state: Tensor | None, is_trained: bool) -> tuple[Tensor, Tensor]:
        output, last = blank_like(x), blank(len(x), x.shape[2])
        states = blank(*x.shape) if is_trained else None
        wide_gate = blank(*x.shape) if is_trained and gate.dtype != torch.float32 else None
        record("recurrence_loop", {"x": x, "gate": gate, "state": state}, [output, last, states, wide_gate])
        ctx.save_for_backward(gate if wide_gate is None else wide_gate, states)
        ctx.dtypes = x.dtype, gate.dtype
        return output, last

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> Gradients:
        gate, states = ctx.saved_tensors
        gradients = [blank_like(gradient, dtype) for dtype in ctx.dtypes]
        # Autograd turns the gradient of each token's slice into a whole tensor, and adds those up.
        scratch = blanks_like(gradient, gradient)
        record("recurrence_loop_backward", {"x": gradient, "gate": gate, "states": states}, [*gradients, *scratch])
        return *gradients, None, None


def rnn_scan(hidden_states: Tensor, recurrent_gate: Tensor, reset: Tensor, recurrent_states: Tensor | None) -> Any:
    if hidden_states.shape[1] == 1:
        return NotImplemented
    is_trained = torch.is_grad_enabled() and hidden_states.requires_grad
    return _GatedRecurrence.apply(hidden_states, recurrent_gate * ~reset, recurrent_states, is_trained)


class _BlockAttention(torch.autograd.Function):
    """MiniMax's loop over blocks of tokens. Queries, keys and values are batch x heads x tokens x head size."""

    @staticmethod
    def forward(ctx: Any, block: int, is_trained: bool, query: Tensor, key: Tensor, value: Tensor) -> Any:
        batch, heads, tokens, head_size = query.shape
        output, last = (
            blank(*query.shape, dtype=query.dtype),
            blank(batch, heads, head_size, head_size, dtype=key.dtype),
        )
        kept = []
        if is_trained:  # the scores, the states, the decayed queries and keys, and in a batch the products' copies
            kept = [blank(batch, heads, tokens, min(block, tokens), dtype=query.dtype)]
            kept.append(blank(math.ceil(tokens / block), *last.shape, dtype=last.dtype))
            kept += [blank_like(output) for _ in range(2 if batch == 1 else 3)]
        read = {"query": query, "key": key, "value": value}
        record("block_attention_loop", read, [output, last, blank_like(output), *kept], chunk_size=block)
        ctx.save_for_backward(query, key, value, *kept)
        ctx.block = block
        return output, last

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> Gradients:
        query, key, value, *_ = ctx.saved_tensors
        *gradients, scratch = (blank(*query.shape, dtype=query.dtype) for _ in range(4))
        read = {"query": query, "key": key, "value": value, "gradient": gradient}
        record("block_attention_loop_backward", read, [*gradients, scratch], chunk_size=ctx.block)
        return None, None, *gradients


def lightning_attention(layer: Any, hidden_states: Tensor, *, attention_mask: Tensor | None, **named: Any) -> Any:
    """Run MiniMax's linear attention on a prompt. Its loop is no function of its own, so this is the whole layer."""
    cache = named.get("cache")
    if "cache" not in named or (cache is not None and cache.get_linear_cache(layer.layer_idx) is not None):
        return NotImplemented
    projected = layer.act_fn(layer.qkv_proj(hidden_states))
    if attention_mask is not None:
        projected = projected * attention_mask.unsqueeze(-1).to(projected.dtype)
    parts = projected.unflatten(-1, (layer.num_attention_heads, 3, -1)).transpose(1, 2).unbind(3)
    is_trained = torch.is_grad_enabled() and projected.requires_grad
    attended, state = _BlockAttention.apply(layer.block_size, is_trained, *parts)
    attended = attended.transpose(1, 2).flatten(2)
    attended = layer.norm(attended)
    attended = layer.output_gate(hidden_states).sigmoid() * attended
    if cache is not None:
        cache.set_linear_cache(layer.layer_idx, state)
    return layer.out_proj(attended), state
