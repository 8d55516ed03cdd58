"""Reads from a transformers config what serving engines read there too: windows, sparsity and the scaled context."""

from contextlib import suppress
from typing import Any

from dryfit._capture.config_settings import context_length, setting
from dryfit._ir.decoder_facts import DECODER_FACT, Decoder, Window

_SCALED_ROTARY_TYPES = ("linear", "dynamic", "yarn")  # the other types' configs state the scaled context


def decoder_facts(model: Any) -> dict[str, Any]:
    config = model.config.get_text_config(decoder=True)
    with suppress(ValueError, TypeError):  # a setting of another meaning must not fail the commands that need none
        layer_types = setting(config, "layer_types") or [None] * setting(config, "num_hidden_layers", default=0)
        selected_tokens = _selected_tokens(config)
        decoder = Decoder(
            model_type=model.config.model_type,
            hidden_size=setting(config, "hidden_size"),
            is_encoder_decoder=bool(setting(model.config, "is_encoder_decoder")),
            states_dtype=setting(model.config, "dtype") is not None,
            windows=_windows(config, layer_types),
            selected_tokens=selected_tokens,
            full_layers=[
                index for index, kind in enumerate(layer_types) if selected_tokens and kind == "full_attention"
            ],
            recurrent_dtype=_recurrent_dtype(config),
            scaled_context_tokens=_scaled_context_tokens(config, context_length(model)),
        )
        return {DECODER_FACT: decoder.model_dump(mode="json", exclude_defaults=True)}
    return {}


def _windows(config: Any, layer_types: list[str | None]) -> list[Window | None]:
    """Return each layer's window, by the rule that transformers' cache follows."""
    own_configs = setting(config, "per_layer_config", default=())
    windows = [
        _window(own_configs[index] if index < len(own_configs) else config, layer_type)
        for index, layer_type in enumerate(layer_types)
    ]
    return windows if any(windows) else []


def _window(config: Any, layer_type: str | None) -> Window | None:
    for word, name in (("sliding", "sliding_window"), ("chunked", "attention_chunk_size")):
        tokens = setting(config, name, default=0)
        if (layer_type is None or word in layer_type) and tokens > 0:
            return Window(tokens=tokens, is_chunked=word == "chunked")
    return None


def _selected_tokens(config: Any) -> int | None:
    in_blocks = setting(config, "index_topk_blocks", default=0) * setting(config, "index_block_size", default=0)
    return setting(config, "index_topk", "indexer_budget") or in_blocks or None


def _recurrent_dtype(config: Any) -> str | None:
    name = str(setting(config, "mamba_ssm_dtype", "mamba_ssm_cache_dtype")).removeprefix("torch.")
    return name if name in ("float32", "float16", "bfloat16") else None


def _scaled_context_tokens(config: Any, context_tokens: int | None) -> int | None:
    rotary = setting(config, "rope_parameters")
    if not (context_tokens and isinstance(rotary, dict) and rotary.get("rope_type") in _SCALED_ROTARY_TYPES):
        return None
    unscaled = rotary.get("original_max_position_embeddings") if rotary["rope_type"] == "yarn" else None
    scaled = int((unscaled or context_tokens) * (rotary.get("factor") or 1))
    return scaled if scaled > context_tokens else None
