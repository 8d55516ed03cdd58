"""Chooses the kernel for scaled_dot_product_attention as CUDA does. The meta device always takes the math kernel."""

import math
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from dryfit._capture.askers import PRETENCE
from dryfit._capture.traced_gpu import TRACED_GPU

aten = torch.ops.aten
Backend = Literal["cudnn", "flash", "efficient", "math"]
_LATENT_HEAD_SIZES = (192, 128)  # of DeepSeek's queries and values


class AttentionCall(NamedTuple):
    """The properties of an attention call that decide its kernel."""

    dtype: torch.dtype
    head_size: int
    value_head_size: int
    query_length: int
    key_length: int
    has_mask: bool
    mask_needs_gradient: bool
    is_causal: bool
    dropout: float
    is_training: bool
    is_grouped: bool  # several query heads share each key head
    switched_off: frozenset[Backend] = frozenset()  # as by sdpa_kernel
    by_transformer_engine: bool = False


def choose_backend(call: AttentionCall, capability: int) -> Backend:
    accepts: dict[Backend, bool] = {
        "cudnn": (capability // 10 in (9, 10) or call.switched_off >= {"flash", "efficient"}) and _cudnn_accepts(call),
        "flash": _flash_accepts(call, capability),
        "efficient": _efficient_accepts(call, capability),
    }
    return next((backend for backend in accepts if accepts[backend] and backend not in call.switched_off), "math")


def _switched_off() -> frozenset[Backend]:
    """Return the kernels that the user's own code has switched off. A named model's trace ignores them."""
    settings = torch.backends.cuda
    is_on: dict[Backend, bool] = {
        "cudnn": settings.cudnn_sdp_enabled(),
        "flash": settings.flash_sdp_enabled(),
        "efficient": settings.mem_efficient_sdp_enabled(),
    }
    return frozenset(backend for backend in is_on if not is_on[backend] and PRETENCE.get())


def _is_half(call: AttentionCall) -> bool:
    return call.dtype in (torch.float16, torch.bfloat16)


def _cudnn_accepts(call: AttentionCall) -> bool:
    heads_fit = all(size % 8 == 0 and size <= 128 for size in (call.head_size, call.value_head_size))
    heads_fit |= call.by_transformer_engine and (call.head_size, call.value_head_size) == _LATENT_HEAD_SIZES
    dropout_fits = (call.dropout * 16).is_integer()
    return _is_half(call) and heads_fit and dropout_fits and call.key_length > 1 and not call.mask_needs_gradient


def _flash_accepts(call: AttentionCall, capability: int) -> bool:
    if capability < 80 or not _is_half(call) or call.has_mask:
        return False
    if call.head_size != call.value_head_size or call.head_size > 256:
        return False
    if call.is_causal and call.query_length != call.key_length:
        return False
    has_little_shared_memory = 86 <= capability <= 89 or capability >= 120
    backward_overflows = 192 < call.head_size <= 224 or (call.head_size > 224 and call.dropout > 0)
    return not (call.is_training and has_little_shared_memory and backward_overflows)


def _efficient_accepts(call: AttentionCall, capability: int) -> bool:
    if call.dtype == torch.float64 or (call.dtype == torch.bfloat16 and capability < 80):
        return False
    if call.is_grouped and torch.__version__ < "2.14":  # the release in which this kernel gained grouped queries
        return False
    has_tensor_cores = capability >= (70 if _is_half(call) else 80)
    alignment = 16 // call.dtype.itemsize if has_tensor_cores else 1
    return call.head_size % alignment == 0 and call.value_head_size % alignment == 0


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    gpu, operands = TRACED_GPU.get(), (query, key, value)
    is_training = torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)
    gpu.called_sdpa = True
    backend: Backend = "math"
    if gpu.fused_attention and _can_fuse(query, key, value, enable_gqa):
        call = AttentionCall(
            query.dtype,
            query.shape[-1],
            value.shape[-1],
            query.shape[-2],
            key.shape[-2],
            attn_mask is not None,
            attn_mask is not None and attn_mask.requires_grad,
            is_causal,
            float(dropout_p),
            is_training,
            query.shape[1] != key.shape[1],
            _switched_off(),
            gpu.has_transformer_engine,
        )
        if call not in gpu.attention_backends:
            gpu.attention_backends[call] = gpu.choose(partial(choose_backend, call), lambda chosen: chosen == "math")
        backend = gpu.attention_backends[call]

    if backend == "math":
        return aten.scaled_dot_product_attention(
            *operands, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if backend == "flash":
        head_size = query.shape[-1]
        padded = [torch.nn.functional.pad(x, (0, -head_size % 8)) if head_size % 8 else x for x in operands]
        output = aten._scaled_dot_product_flash_attention(*padded, dropout_p, is_causal, scale=scale)[0]
        return output[..., :head_size] if head_size % 8 else output

    bias = None if attn_mask is None else _as_bias(attn_mask, query, key, aligned=backend == "efficient")
    kernel = (
        aten._scaled_dot_product_cudnn_attention if backend == "cudnn" else aten._scaled_dot_product_efficient_attention
    )
    return kernel(*operands, bias, is_training, dropout_p, is_causal, scale=scale)[0]


def _can_fuse(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    """Return whether the operands suit a fused kernel. Mismatched ones go to torch, which raises the error."""
    if not all(x.is_meta and x.dim() == 4 and x.stride(-1) == 1 and x.numel() for x in (query, key, value)):
        return False
    heads_match = query.shape[1] % key.shape[1] == 0 if enable_gqa else query.shape[1] == key.shape[1]
    sizes_match = query.shape[0] == key.shape[0] and query.shape[3] == key.shape[3] and key.shape[:3] == value.shape[:3]
    return heads_match and sizes_match and query.dtype == key.dtype == value.dtype


def _as_bias(mask: Tensor, query: Tensor, key: Tensor, *, aligned: bool) -> Tensor:
    if mask.dtype == torch.bool:
        hidden = torch.scalar_tensor(-math.inf, dtype=query.dtype, device=query.device)
        mask = torch.where(mask, 0.0, hidden)
    if aligned and (any(stride % 8 for stride in mask.stride()[:-1]) or mask.stride(-1) != 1):
        length = mask.shape[-1]
        mask = torch.nn.functional.pad(mask, (0, 8 - length % 8))[..., :length]
    return mask.expand(*query.shape[:3], key.shape[2])
