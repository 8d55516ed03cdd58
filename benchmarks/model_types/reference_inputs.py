"""Inputs that are made without dryfit, to learn whether a model that dryfit fails on can run at all."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto import feature_extraction_auto, image_processing_auto

TOKENS = 32


def reference_inputs(model: Any) -> Iterator[dict[str, Any]]:
    """Yield plain guesses at a model's inputs: text, pixels and sound, alone and together."""
    accepted = inspect.signature(model.forward).parameters
    tokens = torch.full((1, TOKENS), 5)
    text = {name: tokens for name in accepted if name.endswith("input_ids")}
    guesses = [text, {"input_ids": tokens}]
    for media in _media(model):
        guesses += [media, media | text]
    with suppress(Exception):
        guesses.append(model.dummy_inputs)
    for guess in guesses:
        inputs = {name: value for name, value in guess.items() if name in accepted and torch.is_tensor(value)}
        if inputs:
            yield {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in inputs.items()}


def _media(model: Any) -> Iterator[dict[str, Any]]:
    config = model.config
    vision = getattr(config, "vision_config", None) or config
    main = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
    side = getattr(vision, "image_size", None) or 224
    pixels = (getattr(vision, "num_channels", 3), *((side, side) if isinstance(side, int) else side))
    frames = getattr(vision, "num_frames", 2)
    yield from ({"pixel_values": torch.rand(1, *shape)} for shape in (pixels, (frames, *pixels)))
    yield {"pixel_values_videos": torch.rand(1, frames, *pixels)}
    yield from ({"input_values": torch.rand(shape)} for shape in ((1, 16000), (1, 1, 16000)))
    for bins in {getattr(config, name, 80) for name in ("num_mel_bins", "feature_size", "input_feat_size")}:
        yield from (
            {"input_features": torch.rand(shape)} for shape in ((1, 400, bins), (1, bins, 400), (1, bins, 3000))
        )
    if steps := getattr(config, "context_length", None):
        channels = getattr(config, "num_input_channels", 1)
        yield from ({"past_values": torch.rand(shape)} for shape in ((1, steps), (1, steps, channels)))
    family = type(model).__module__.split(".")[-2]
    with suppress(Exception):
        name = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES[family]["torchvision"]
        made = dict(getattr(transformers, name)()(np.ones((224, 224, 3), np.uint8), return_tensors="pt"))
        yield made
        yield {main: made["pixel_values"], "grid_thw": made["image_grid_thw"]}
    with suppress(Exception):
        extractor = getattr(transformers, feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES[family])()
        rate = extractor.sampling_rate
        yield dict(extractor(np.ones(rate, np.float32), sampling_rate=rate, return_tensors="pt"))
