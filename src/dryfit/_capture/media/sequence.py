"""Lays out a sequence that starts with the placeholders of images and audio, and the inputs that go with each token."""

from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from dryfit._capture.config_settings import nested_setting, ordinary_token
from dryfit._capture.examples import filled

Modality = Literal["image", "audio"]

IGNORED_LABEL = -100
# These have an entry for each token, and so grow with the sequence.
PER_TOKEN_ARGUMENTS = (
    *("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids"),
    *("image_embeds_position_mask", "cross_attention_mask", "image_attention_mask"),
)

_TOKEN_TYPES: dict[Modality, int] = {"image": 1, "audio": 3}  # as transformers' processors number them
_PLACEHOLDERS: dict[Modality, tuple[str, ...]] = {
    "image": ("image_token_id", "image_token_index", "image_patch_id"),
    "audio": ("audio_token_id", "audio_token_index"),
}
_OPENERS: dict[Modality, tuple[str, ...]] = {
    "image": ("vision_start_token_id", "image_start_token_id"),
    "audio": ("audio_start_token_id",),
}


class Span(NamedTuple):
    """The placeholders of one image, or of a sample's audio."""

    modality: Modality
    tokens: int


def placeholder_token(config: Any, modality: Modality) -> int | None:
    token = nested_setting(config, *_PLACEHOLDERS[modality])
    return token if isinstance(token, int) else None


def least_length(spans: Collection[Span]) -> int:
    """Return the shortest sequence that holds these spans, with a token of text after each."""
    return sum(span.tokens + 1 for span in spans if span.tokens) or 1


def token_inputs(
    config: Any, accepted: Collection[str], media: Mapping[str, Tensor], spans: Collection[Span], shape: tuple[int, int]
) -> tuple[dict[str, Tensor], Tensor]:
    """Return the token ids with the other inputs that follow them, and labels that leave the placeholders out."""
    batch, length = shape
    text = ordinary_token(config)
    ids, types = torch.full((length,), text, dtype=torch.int32), torch.zeros(length, dtype=torch.int8)
    has_room, start = length >= least_length(spans) + len(spans), 0
    for modality, tokens in spans:
        opener, token = nested_setting(config, *_OPENERS[modality]), placeholder_token(config, modality)
        if has_room and tokens and isinstance(opener, int):  # some models find an image by the token before it
            ids[start] = opener
            start += 1
        place = slice(start, min(start + tokens, length - 1))
        ids[place], types[place] = text if token is None else token, _TOKEN_TYPES[modality]
        start += tokens + bool(tokens)

    inputs = {"input_ids": filled(shape, ids), "attention_mask": filled(shape, 1)}
    inputs |= {name: filled(shape, types) for name in ("mm_token_type_ids", "moe_mm_token_type_ids")}
    if types.any():
        inputs["image_embeds_position_mask"] = filled(shape, types == _TOKEN_TYPES["image"])
        if "mm_token_type_ids" not in accepted and not nested_setting(config, "type_vocab_size"):  # unlike BERT's
            inputs["token_type_ids"] = filled(shape, types == _TOKEN_TYPES["image"])
    # Where tokens attend to the images from the side, each sees them all.
    if "aspect_ratio_mask" in media:
        inputs["cross_attention_mask"] = filled((batch, length, *media["aspect_ratio_mask"].shape[1:]), 1)
    elif "pixel_values" in media and media["pixel_values"].dim() == 5:
        inputs["image_attention_mask"] = filled((batch, length, media["pixel_values"].shape[1]), 1)
    labels = filled(shape, ids.masked_fill(types > 0, IGNORED_LABEL))
    return {name: value for name, value in inputs.items() if name in accepted and name not in media}, labels
