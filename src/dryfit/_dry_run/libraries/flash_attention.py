"""Stands in for the flash-attn package, whose kernel torch has too."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dryfit._capture.block_attention import packed_attention
from dryfit._capture.traced_gpu import TRACED_GPU
from dryfit._dry_run.libraries.replacing import replace

if TYPE_CHECKING:
    from dryfit._dry_run.script_session import ScriptSession

_FIRST_CAPABILITY = 80


def check_flash_operands(query: Tensor) -> None:
    """Raise what the package would."""
    if TRACED_GPU.get().choose(lambda capability: capability < _FIRST_CAPABILITY):
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
    if query.dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")


# The functions take the package's own parameters, which transformers reads from their signatures.
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    *_: Any,
    **__: Any,
) -> Any:
    check_flash_operands(q)
    heads_first = (operand.transpose(1, 2) for operand in (q, k, v))
    is_causal = causal and q.shape[1] == k.shape[1]  # fewer queries are the last ones, which see nearly every key
    return torch.ops.aten._scaled_dot_product_flash_attention(*heads_first, dropout_p, is_causal)[0].transpose(1, 2)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    *_: Any,
    **__: Any,
) -> Any:
    check_flash_operands(q)
    return packed_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, int(max_seqlen_k), causal and len(q) == len(k))[0]


def replace_in_package(session: "ScriptSession", interface: Any) -> None:
    def varlen_qkvpacked(qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any) -> Any:
        query, key, value = qkv.unbind(1)
        return flash_attn_varlen_func(
            query, key, value, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs
        )

    vars(interface).update(
        flash_attn_func=flash_attn_func,
        flash_attn_varlen_func=flash_attn_varlen_func,
        flash_attn_qkvpacked_func=lambda qkv, *args, **kwargs: flash_attn_func(*qkv.unbind(2), *args, **kwargs),
        flash_attn_kvpacked_func=lambda q, kv, *args, **kwargs: flash_attn_func(q, *kv.unbind(2), *args, **kwargs),
        flash_attn_varlen_qkvpacked_func=varlen_qkvpacked,
    )


def offer_to_transformers(session: "ScriptSession", library: Any) -> None:
    """Make every flash implementation that a script may name run these functions, whether it is installed or not."""
    from transformers import modeling_flash_attention_utils as flash

    def choose(real: Any, model: Any, attn_implementation: str | None, *args: Any, **kwargs: Any) -> Any:
        if "flash" not in (attn_implementation or "") or not model._supports_flash_attn:
            return real(model, attn_implementation, *args, **kwargs)
        functions = library.ALL_ATTENTION_FUNCTIONS
        if attn_implementation not in functions:  # a kernel from the Hub
            from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as masks

            for table in (functions, masks):
                table.register(attn_implementation, table["flash_attention_2"])
        session.log.assumptions.append(
            f"{attn_implementation} is taken to be installed, and to run as torch's flash kernel"
        )
        return attn_implementation

    with_cache = (None,) if hasattr(flash, "_flash_with_kvcache_fn") else ()  # older releases expect one fewer
    stand_ins = flash_attn_func, flash_attn_varlen_func, *with_cache, flash._pad_input, flash._unpad_input
    replace(flash, "_lazy_imports", lambda *_, **__: stand_ins)
    replace(library.PreTrainedModel, "_check_and_adjust_attn_implementation", choose)
