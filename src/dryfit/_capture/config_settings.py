"""Reads the settings of a transformers config, wherever among its nested configs they are."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

from torch import nn

_CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions", "context_length")


class Contexts(NamedTuple):
    """The most tokens that a model reads and writes. They differ only in an encoder-decoder."""

    prompt: int | None
    answer: int | None


def setting(config: Any, *names: str, default: Any = None) -> Any:
    """Return the first of these settings that the config has, or `default`."""
    for name in names:
        with suppress(Exception):  # transformers raises for a setting that differs from layer to layer
            if (value := getattr(config, name)) is not None:
                return value
    return default


def nested_configs(config: Any) -> Iterator[Any]:
    """Yield the config, and then those inside it."""
    yield config
    for part in vars(config).values():
        if hasattr(part, "sub_configs"):
            yield from nested_configs(part)


def nested_setting(config: Any, *names: str, default: Any = None) -> Any:
    """Return the first of these settings in the outermost config that has one, or `default`."""
    found = (setting(part, *names) for part in nested_configs(config))
    return next((value for value in found if value is not None), default)


def contexts_of(model: Any) -> Contexts:
    config = model.config
    decoder = (_part(config, "decoder", "decoder_config", "generator") or config).get_text_config()
    answer = _positions(model, setting(decoder, "max_decoder_position_embeddings", *_CONTEXT_NAMES))
    encoder = _part(config, "encoder", "encoder_config", "text_encoder", "question_encoder") or decoder
    if model.main_input_name != "input_ids":  # its positions are no tokens
        return Contexts(answer, answer)
    prompt = setting(encoder.get_text_config(), "max_encoder_position_embeddings", *_CONTEXT_NAMES)
    return Contexts(_positions(model, prompt), answer)


def context_length(model: Any) -> int | None:
    """Return the most tokens that every part of the model takes."""
    return min(filter(None, contexts_of(model)), default=None)


def _part(config: Any, *names: str) -> Any:
    """Return the first nested config with one of these names. Some models keep a plain dict there."""
    return next((part for name in names if hasattr(part := setting(config, name), "sub_configs")), None)


def _positions(model: Any, length: Any) -> int | None:
    if not isinstance(length, int) or length <= 0:
        return None
    for name, module in model.named_modules():
        is_position_table = isinstance(module, nn.Embedding) and "position" in name and module.num_embeddings == length
        if is_position_table and module.padding_idx is not None:  # RoBERTa's positions start after the padding index
            return int(length - module.padding_idx - 1)
    return length


def ordinary_token(config: Any) -> int:
    """Return a token id with no special meaning. A padding token, for example, would trigger a mask."""
    return next(ordinary_tokens(config))


def ordinary_tokens(config: Any) -> Iterator[int]:
    """Yield the token ids that the config gives no special meaning, from the lowest up and without end."""
    special: set[int] = set()
    for part in nested_configs(config):
        for name, value in vars(part).items():
            if name.endswith(("_token_id", "_token_index", "_index")):
                special.update(token for token in (value if isinstance(value, list) else [value]) if type(token) is int)
    return (token for token in count(3) if token not in special)
