"""The architectures that MLC can load from dryfit: their weights, and where a checkpoint keeps each."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Kind = Literal["embedding", "linear", "plain"]

HEAD = "lm_head.weight"
ROUTER = re.compile(r"(^|\.)(gate|router)\.weight$")  # of a mixture of experts, which MLC does not quantize


class Entry(NamedTuple):
    """One weight of a cache. `parts` maps each checkpoint name to its rows, with sizes named as in `Architecture`."""

    name: str
    kind: Kind
    parts: Mapping[str, str]
    columns: str | None = None  # None for a vector


@dataclass(frozen=True)
class Family:
    """One architecture's weights, in the legacy format's order. Names start with `prefix`, and `blocks` in a block."""

    class_name: str  # in transformers
    prefix: str  # which a checkpoint of the bare model lacks
    embeddings: tuple[Entry, ...]  # the tokens' table first
    blocks: str
    block: tuple[Entry, ...]
    final_norm: tuple[Entry, ...]  # its gain, then any bias
    defaults: Mapping[str, Any]  # transformers' own
    ignored: str  # a pattern for the buffers that checkpoints hold
    required: Mapping[str, Any] = field(default_factory=dict)  # settings that MLC's model has no weights for
    assumed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # settings that it passes over
    copies_tied_head: bool = False
    rewrites_head: bool = False  # see weights/head.py; measured to help after a LayerNorm, and to harm Llama's
    transposed_checkpoint: bool = False  # the blocks' matrices are saved as [K, N]
    legacy_plain: tuple[str, ...] = ()  # tables that the legacy format did not quantize
    legacy_plain_first: bool = False


def _vector(name: str, size: str = "hidden_size") -> Entry:
    return Entry(name, "plain", {name: size})


def _table(name: str, rows: str) -> Entry:
    return Entry(f"{name}.weight", "embedding", {f"{name}.weight": rows}, "hidden_size")


def _layer_norm(name: str) -> tuple[Entry, ...]:
    return _vector(f"{name}.weight"), _vector(f"{name}.bias")


def _linear(name: str, rows: str | Mapping[str, str], columns: str, *, bias: bool = False) -> tuple[Entry, ...]:
    parts = {name: rows} if isinstance(rows, str) else rows
    weight = Entry(f"{name}.weight", "linear", {f"{part}.weight": size for part, size in parts.items()}, columns)
    biases = Entry(f"{name}.bias", "plain", {f"{part}.bias": size for part, size in parts.items()})
    return (weight, biases) if bias else (weight,)


def _gpt(class_name: str, **particulars: Any) -> Family:
    return Family(
        class_name,
        prefix="transformer.",
        embeddings=(_table("wte", "vocab_size"), _table("wpe", "positions")),
        blocks="h",
        block=(
            *_layer_norm("ln_1"),
            *_layer_norm("ln_2"),
            *_linear("attn.c_attn", "qkv_size", "hidden_size", bias=True),
            *_linear("attn.c_proj", "hidden_size", "hidden_size", bias=True),
            *_linear("mlp.c_fc", "mlp_size", "hidden_size", bias=True),
            *_linear("mlp.c_proj", "hidden_size", "mlp_size", bias=True),
        ),
        final_norm=_layer_norm("ln_f"),
        defaults={"hidden_size": 768, "layers": 12, "heads": 12, "vocab_size": 50257, "positions": 1024, "tied": True},
        ignored=r"(.*\.attn\.(masked_)?|(transformer\.)?)bias",
        assumed={
            "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu"),
            "scale_attn_weights": (True,),
        },
        copies_tied_head=True,
        rewrites_head=True,
        legacy_plain=("transformer.wpe.weight",),
        legacy_plain_first=True,
        **particulars,
    )


def _llama(class_name: str, qkv: str, *, qkv_bias: bool, defaults: Mapping[str, int], **particulars: Any) -> Family:
    attention = {"self_attn.q_proj": "query_size", "self_attn.k_proj": "key_size", "self_attn.v_proj": "key_size"}
    return Family(
        class_name,
        prefix="model.",
        embeddings=(_table("embed_tokens", "vocab_size"),),
        blocks="layers",
        block=(
            *_linear(qkv, attention, "hidden_size", bias=qkv_bias),
            *_linear("self_attn.o_proj", "hidden_size", "query_size"),
            *_linear("mlp.gate_up_proj", {"mlp.gate_proj": "mlp_size", "mlp.up_proj": "mlp_size"}, "hidden_size"),
            *_linear("mlp.down_proj", "hidden_size", "mlp_size"),
            _vector("input_layernorm.weight"),
            _vector("post_attention_layernorm.weight"),
        ),
        final_norm=(_vector("norm.weight"),),
        defaults={"hidden_size": 4096, "layers": 32, "heads": 32, "tied": False, **defaults},
        ignored=r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)",
        **particulars,
    )


FAMILIES = {
    "gpt2": _gpt("GPT2LMHeadModel", transposed_checkpoint=True, required={"add_cross_attention": False}),
    "gpt_bigcode": _gpt("GPTBigCodeForCausalLM", required={"add_cross_attention": False, "multi_query": True}),
    "llama": _llama(
        "LlamaForCausalLM",
        "self_attn.qkv_proj",
        qkv_bias=False,
        defaults={"inner_size": 11008, "vocab_size": 32000, "positions": 2048},
        required={"attention_bias": False, "mlp_bias": False},
        assumed={"hidden_act": ("silu", "swish")},
    ),
    "qwen2": _llama(
        "Qwen2ForCausalLM",
        "self_attn.c_attn",
        qkv_bias=True,
        defaults={"inner_size": 22016, "vocab_size": 151936, "positions": 32768, "stated_key_heads": 32},
        assumed={"use_sliding_window": (False,)},
    ),
}
