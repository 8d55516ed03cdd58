"""Between a transformers folder and mlc-chat-config.json, in both directions."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from dryfit._formats.json_file import read_as
from dryfit._formats.weight_configs import TOKENIZER_FILES, ChatConfig, TokenIds, token_ids
from dryfit._record.errors import ModelError
from dryfit._record.weight_schemes import CacheScheme
from dryfit._weights.architecture import Architecture, rope_of
from dryfit._weights.conversations import CONVERSATIONS, PLAIN, conv_template, recognise

_PREFILL_TOKENS = 2048
_RUNTIME_SETTINGS = {"tensor_parallel_shards": 1, "max_batch_size": 128}
_NOT_FOR_TRANSFORMERS = (
    *_RUNTIME_SETTINGS,
    "prefill_chunk_size",
    "pipeline_parallel_stages",
    "disaggregation",
    "dtype",
)


class _AddedToken(BaseModel):
    id: int
    content: str


class _Tokenizer(BaseModel):
    added_tokens: list[_AddedToken] = []
    normalizer: dict[str, Any] | None = None
    pre_tokenizer: dict[str, Any] | None = None
    post_processor: dict[str, Any] | None = None
    decoder: dict[str, Any] | None = None


class _TokenizerSettings(BaseModel):
    chat_template: str | list[dict[str, str]] | None = None


class _Generation(BaseModel):
    temperature: float | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    eos_token_id: TokenIds = None


Settings = TypeVar("Settings", bound=BaseModel)


def _read_if_there(kind: type[Settings], path: Path) -> Settings:
    return read_as(kind, path) if path.exists() else kind()


def chat_config_of(
    folder: Path, config: Mapping[str, Any], architecture: Architecture, scheme: CacheScheme, conversation: str | None
) -> tuple[dict[str, Any], list[str]]:
    """And warnings."""
    tokenizer = _read_if_there(_Tokenizer, folder / "tokenizer.json")
    generation = _read_if_there(_Generation, folder / "generation_config.json")
    files, chat_template = [name for name in TOKENIZER_FILES if (folder / name).is_file()], _chat_template(folder)
    warnings = []
    if not {"tokenizer.json", "tokenizer.model"} & set(files):
        warnings.append("The model has no tokenizer.json or tokenizer.model, and WebLLM needs one")
    name = conversation or recognise(chat_template)
    if chat_template and name == PLAIN and conversation is None:
        warnings.append("Its chat template is not recognised, so prompts pass as plain text; edit conv_template")

    bos = token_ids(config.get("bos_token_id"))[:1]
    eos = list(dict.fromkeys(token_ids(generation.eos_token_id) + token_ids(config.get("eos_token_id"))))
    stops = [token.id for token in tokenizer.added_tokens if token.content in CONVERSATIONS[name].stop]
    adds_bos = name != PLAIN or bool(_steps(tokenizer.post_processor, "TemplateProcessing", "special_tokens"))
    sizes = {
        "context_window_size": architecture.positions,
        "prefill_chunk_size": min(architecture.positions, _PREFILL_TOKENS),
    }
    return {
        "version": "0.1.0",
        "model_type": architecture.model_type,
        "quantization": scheme.name,
        "model_config": _model_settings(config, architecture) | sizes | _RUNTIME_SETTINGS,
        "vocab_size": architecture.vocab_size,
        **sizes,
        "sliding_window_size": -1,
        "attention_sink_size": -1,
        "tensor_parallel_shards": 1,
        "pipeline_parallel_stages": 1,
        **{
            "temperature": 1.0,
            "top_p": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "repetition_penalty": 1.0,
        },
        **generation.model_dump(exclude={"eos_token_id"}, exclude_none=True),
        "tokenizer_files": files,
        "tokenizer_info": _tokenizer_info(tokenizer, "tokenizer.model" in files),
        "conv_template": conv_template(name, chat_template, bos * adds_bos, list(dict.fromkeys(eos + stops))),
        "pad_token_id": [*token_ids(config.get("pad_token_id")), 0][0],
        "bos_token_id": [*bos, *eos, 1][0],
        "eos_token_id": eos if len(eos) > 1 else [*eos, 2][0],
    }, warnings


def _chat_template(folder: Path) -> str:
    path = folder / "chat_template.jinja"
    if path.is_file():
        try:
            return path.read_text(encoding="utf-8")
        except UnicodeDecodeError as error:
            raise ModelError(f"{path} is not UTF-8 text. Save it in UTF-8.") from error
    stated = _read_if_there(_TokenizerSettings, folder / "tokenizer_config.json").chat_template or ""
    return stated if isinstance(stated, str) else "".join(entry.get("template", "") for entry in stated)


def _model_settings(config: Mapping[str, Any], model: Architecture) -> dict[str, Any]:
    """MLC's models keep the names of transformers 4, but have no defaults for them."""
    if model.family.prefix == "transformer.":
        return {
            "n_embd": model.hidden_size,
            "n_inner": model.mlp_size,
            "n_head": model.heads,
            "n_layer": model.layers,
            "n_positions": model.positions,
            "vocab_size": model.vocab_size,
            "layer_norm_epsilon": config.get("layer_norm_epsilon", 1e-5),
            "scale_attn_by_inverse_layer_idx": config.get("scale_attn_by_inverse_layer_idx", False),
        }
    rope_base, rope_scaling = rope_of(config)
    return {
        "hidden_act": config.get("hidden_act", "silu"),
        "hidden_size": model.hidden_size,
        "intermediate_size": model.mlp_size,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.key_heads,
        "head_dim": model.head_size,
        "num_hidden_layers": model.layers,
        "vocab_size": model.vocab_size,
        "rms_norm_eps": config.get("rms_norm_eps", 1e-6),
        "tie_word_embeddings": model.tied,
        "rope_theta": rope_base,
        "position_embedding_base": rope_base,
        "rope_scaling": rope_scaling,
    }


def transformers_config_of(chat: ChatConfig) -> dict[str, Any]:
    settings = {key: value for key, value in (chat.settings or {}).items() if key not in _NOT_FOR_TRANSFORMERS}
    context = settings.pop("context_window_size", None)
    if context and "n_positions" not in settings:
        settings["n_positions" if "n_embd" in settings else "max_position_embeddings"] = context
    if base := settings.pop("position_embedding_base", None):
        settings["rope_theta"] = base
    stated = {key: value for key, value in settings.items() if value not in (None, -1)}  # both mean the default
    tokens = chat.model_dump(include={"bos_token_id", "eos_token_id"}, exclude_none=True)
    return stated | tokens | {"model_type": chat.model_type}


def _steps(stage: Any, kind: str, key: str = "type") -> list[Any]:
    """The values of `key` in a tokenizer's steps of that kind, however its sequences nest."""
    if isinstance(stage, list):
        return [value for step in stage for value in _steps(step, kind, key)]
    if not isinstance(stage, dict):
        return []
    return [stage[key]] if stage.get("type") == kind and stage.get(key) else _steps(list(stage.values()), kind, key)


def _tokenizer_info(tokenizer: _Tokenizer, has_sentencepiece: bool) -> dict[str, Any]:
    if tokenizer.decoder is None:
        is_byte_level, prepends, strips = not has_sentencepiece, has_sentencepiece, has_sentencepiece
    else:
        is_byte_level, strips = bool(_steps(tokenizer.decoder, "ByteLevel")), bool(_steps(tokenizer.decoder, "Strip"))
        schemes = _steps(tokenizer.pre_tokenizer, "Metaspace", "prepend_scheme")
        prepends = bool(_steps(tokenizer.normalizer, "Prepend")) or any(scheme != "never" for scheme in schemes)
    return {
        "token_postproc_method": "byte_level" if is_byte_level else "byte_fallback",
        "prepend_space_in_encode": prepends,
        "strip_space_in_decode": strips,
    }
