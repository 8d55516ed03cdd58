"""Converts between a transformers config and mlc-chat-config.json."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from dryfit._commands.weights.architecture import Architecture, has_rope
from dryfit._commands.weights.configs import ChatConfig, TokenIds, is_present, read_or_default
from dryfit._commands.weights.conversations import CONVERSATIONS, PLAIN, conv_template, recognise
from dryfit._commands.weights.tokenizer_files import Tokenizer, read_chat_template
from dryfit._models.hub import TOKENIZER_FILES
from dryfit._transform.cache_schemes import CacheScheme

_PREFILL_TOKENS = 2048
_RUNTIME_SETTINGS = {"tensor_parallel_shards": 1, "max_batch_size": 128}
_NOT_FOR_TRANSFORMERS = (
    *_RUNTIME_SETTINGS,
    "prefill_chunk_size",
    "pipeline_parallel_stages",
    "disaggregation",
    "dtype",
)
_SAMPLING = {
    "temperature": 1.0,
    "top_p": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}
_DEFAULT_AT_ZERO = ("head_dim", "num_key_value_heads")


class _Generation(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    eos_token_id: TokenIds = []


def chat_config_of(
    folder: Path, tokenizer: Tokenizer, architecture: Architecture, scheme: CacheScheme, conversation: str | None
) -> tuple[dict[str, Any], list[str]]:
    """Return the content of mlc-chat-config.json, and warnings about it."""
    generation = read_or_default(_Generation, folder / "generation_config.json")
    files, chat_template = [name for name in TOKENIZER_FILES if is_present(folder / name)], read_chat_template(folder)
    warnings = []
    if not {"tokenizer.json", "tokenizer.model"} & set(files):
        warnings.append("The model has no tokenizer.json or tokenizer.model, and WebLLM needs one")
    name = conversation or recognise(chat_template)
    if chat_template and name == PLAIN and conversation is None:
        warnings.append("Its chat template is not recognised, so prompts pass as plain text; edit conv_template")

    bos, eos = architecture.bos_token_id[:1], list(dict.fromkeys(generation.eos_token_id + architecture.eos_token_id))
    stops = [token.id for token in tokenizer.added_tokens if token.content in CONVERSATIONS[name].stop]
    if not eos + stops:
        warnings.append("No config gives an eos_token_id, so answers never stop; edit stop_token_ids")
    adds_bos = name != PLAIN or tokenizer.adds_special_tokens
    sizes = {
        "context_window_size": architecture.positions,
        "prefill_chunk_size": min(architecture.positions, _PREFILL_TOKENS),
    }
    return {
        "version": "0.1.0",
        "model_type": architecture.model_type,
        "quantization": scheme.name,
        "model_config": _model_settings(architecture) | sizes | _RUNTIME_SETTINGS,
        "vocab_size": architecture.vocab_size,
        # MLC never samples the rows beyond it, which only pad the embedding.
        "active_vocab_size": min(tokenizer.length or architecture.vocab_size, architecture.vocab_size),
        **sizes,
        "sliding_window_size": -1,
        "attention_sink_size": -1,
        "tensor_parallel_shards": 1,
        "pipeline_parallel_stages": 1,
        **_SAMPLING,
        **generation.model_dump(exclude={"eos_token_id"}, exclude_none=True),
        "tokenizer_files": files,
        "tokenizer_info": tokenizer.mlc_info("tokenizer.model" in files),
        "conv_template": conv_template(name, chat_template, bos if adds_bos else [], list(dict.fromkeys(eos + stops))),
        "pad_token_id": [*architecture.pad_token_id, 0][0],
        "bos_token_id": [*bos, *eos, 1][0],
        "eos_token_id": eos if len(eos) > 1 else [*eos, 2][0],
    }, warnings


def _model_settings(model: Architecture) -> dict[str, Any]:
    """Return MLC's `model_config`. It uses the names of transformers 4 and has no defaults, so all are set."""
    if not has_rope(model.family):
        return {
            "n_embd": model.hidden_size,
            "n_inner": model.mlp_size,
            "n_head": model.heads,
            "n_layer": model.layers,
            "n_positions": model.positions,
            "vocab_size": model.vocab_size,
            "layer_norm_epsilon": 1e-5 if model.norm_epsilon is None else model.norm_epsilon,
            "scale_attn_by_inverse_layer_idx": model.scales_by_layer,
        }
    return {
        "hidden_act": model.activation,
        "hidden_size": model.hidden_size,
        "intermediate_size": model.mlp_size,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.key_heads,
        "head_dim": model.head_size,
        "num_hidden_layers": model.layers,
        "vocab_size": model.vocab_size,
        "rms_norm_eps": 1e-6 if model.norm_epsilon is None else model.norm_epsilon,
        "tie_word_embeddings": model.tied,
        "rope_theta": model.rope_base,
        "position_embedding_base": model.rope_base,
        "rope_scaling": model.rope_scaling,
    }


def transformers_config_of(chat: ChatConfig) -> dict[str, Any]:
    settings = {key: value for key, value in (chat.settings or {}).items() if key not in _NOT_FOR_TRANSFORMERS}
    context = settings.pop("context_window_size", None)
    if context and "n_positions" not in settings:
        settings["n_positions" if "n_embd" in settings else "max_position_embeddings"] = context
    if base := settings.pop("position_embedding_base", None):
        settings["rope_theta"] = base
    stated = {key: value for key, value in settings.items() if not _means_default(key, value)}
    tokens = {"bos_token_id": chat.bos_token_id[:1], "eos_token_id": chat.eos_token_id}
    stated |= {key: ids if len(ids) > 1 else ids[0] for key, ids in tokens.items() if ids}
    return stated | {"model_type": chat.model_type}


def _means_default(key: str, value: Any) -> bool:
    return value in (None, -1) or (value == 0 and key in _DEFAULT_AT_ZERO)
