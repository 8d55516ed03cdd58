"""The gated delta rule and Kimi's variant of it, with the tensors that flash-linear-attention 0.6 makes and keeps.

Queries, keys and values are batch x tokens x heads x head size. The decay g has one number for each value head, or in
Kimi's variant one for each feature of its key. Where the library picks kernels by the GPU, this takes the larger.
"""

import math
from typing import Any

import torch
from torch import Tensor

from dryfit._capture.scans.recording import Gradients, blank, blank_like, blanks_like, record

_CHUNK_TOKENS = 64


def _state_shape(key: Tensor, value: Tensor) -> tuple[int, ...]:
    return len(value), value.shape[2], key.shape[3], value.shape[3]


def _like_keys(key: Tensor, value: Tensor, count: int, dtype: torch.dtype | None = None) -> list[Tensor]:
    """Return tensors that hold a key for each value head."""
    return [blank(*value.shape[:3], key.shape[3], dtype=dtype or key.dtype) for _ in range(count)]


def _chunk_scratch(key: Tensor, value: Tensor, decayed_copies: int) -> list[Tensor]:
    """Return the state of every chunk, and the keys and values as the rule corrects them."""
    states = blank(math.ceil(value.shape[1] / _CHUNK_TOKENS), *_state_shape(key, value), dtype=key.dtype)
    return [states, *_like_keys(key, value, 1 + decayed_copies), blank_like(value), blank_like(value)]


class _ChunkedDeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, normalizes: bool, keeps_state: bool, *tensors: Any) -> tuple[Tensor, Tensor | None]:
        query, key, value, g, beta, state = (None if tensor is None else tensor.contiguous() for tensor in tensors)
        assert query is not None and key is not None and value is not None and g is not None
        is_kimi = g.dim() == 4
        normalized = blanks_like(query, key) if normalizes else ()
        norms = [blank(*key.shape[:3]) for _ in normalized]
        triangles = [blank(*value.shape[:3], _CHUNK_TOKENS, dtype=key.dtype) for _ in range(2 if is_kimi else 1)]
        summed_g = blank_like(g, torch.float32)
        output, last = blank_like(value), blank(*_state_shape(key, value)) if keeps_state else None
        made = [output, last, *normalized, *norms, *triangles, summed_g, *_chunk_scratch(key, value, is_kimi)]
        read = {"query": query, "key": key, "value": value, "g": g, "beta": beta, "state": state}
        record("delta_rule", read, made, chunk_size=_CHUNK_TOKENS)
        also_kept = (*norms, *triangles, g if is_kimi else None)
        ctx.save_for_backward(*(normalized or (query, key)), value, summed_g, beta, state, *also_kept)
        return output, last

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor | None) -> Gradients:
        query, key, value, g, beta, state, *also_kept = ctx.saved_tensors
        is_kimi, gradients = g.dim() == 4, blanks_like(query, key, value, g, beta, state)
        scratch = _chunk_scratch(key, value, 2 * is_kimi)
        scratch += [blank_like(scratch[0]), blank_like(value), blank_like(g)]  # their gradients
        if is_kimi:
            scratch += [*_like_keys(key, value, 2, torch.float32), blank(2, *value.shape[:3], _CHUNK_TOKENS)]
        elif key.shape[2] != value.shape[2]:
            scratch += _like_keys(key, value, 2)
        read = {"query": query, "key": key, "value": value, "g": g, "beta": beta, "gradient": gradient.contiguous()}
        read |= {f"kept_{number}": tensor for number, tensor in enumerate(also_kept)}
        record("delta_rule_backward", read, [*gradients, *scratch], chunk_size=_CHUNK_TOKENS)
        return None, None, *gradients


def chunk_delta_rule(*tensors: Tensor, g: Tensor, beta: Tensor, output_final_state: bool, **named: Any) -> Any:
    normalizes = named.get("use_qk_l2norm_in_kernel", False)
    return _ChunkedDeltaRule.apply(normalizes, output_final_state, *tensors, g, beta, named.get("initial_state"))


def recurrent_delta_rule(query: Tensor, key: Tensor, value: Tensor, *, output_final_state: bool, **named: Any) -> Any:
    read = {"query": query, "key": key, "value": value, "g": named["g"], "beta": named["beta"]}
    read = {name: tensor.contiguous() for name, tensor in read.items()}
    made = blank_like(read["value"]), blank(*_state_shape(key, value)) if output_final_state else None
    record("delta_rule_step", read | {"state": named.get("initial_state")}, made)
    return made
