"""Prepares a stretch of audio with transformers' own feature extractor, or else in the usual layouts."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dryfit._capture.config_settings import nested_setting, setting
from dryfit._capture.examples import unknown
from dryfit._capture.media.features import Features, as_arguments, forward_parameters
from dryfit._capture.media.processor_classes import feature_extractors
from dryfit._capture.media.processor_files import saved_settings

USUAL_SECONDS = 10
AUDIO_ARGUMENTS = ("input_features", "audio_input_features", "audio_mel", "input_values")

_SAMPLES_PER_SECOND = 16_000
_MAX_SAMPLES_PER_SECOND = 192_000
_FRAMES_PER_SECOND = 100
_BINS: tuple[str, ...] = (
    "num_mel_bins",
    "feature_projection_input_dim",
    "input_feat_per_channel",
    "input_feat_size",
    "input_dim",
)
_BINS += ("input_size",)
_USUAL_BINS = (128, 80)
_MASKS = ("feature_attention_mask", "input_features_mask", "audio_mel_mask", "padding_mask")


def audio_config(model: Any) -> Any:
    return nested_setting(model.config, "audio_config", "encoder_config", "encoder", default=model.config)


def window_seconds(model: Any) -> float | None:
    """Return the length that an encoder like Whisper's pads all audio to, or None if it takes any."""
    positions = setting(audio_config(model), "max_source_positions")
    is_like_whisper = positions and setting(audio_config(model), "num_mel_bins")
    return 2 * positions / _FRAMES_PER_SECOND if is_like_whisper else None


def audio_candidates(model: Any, seconds: float, side_files: Mapping[str, Any]) -> Iterator[Features]:
    """Yield the forms that a sample's audio may take, the best informed first. The model decides among them."""
    accepted = forward_parameters(model)
    _, saved = saved_settings(side_files, "feature_extractor")
    rate = saved.get("sampling_rate") or nested_setting(model.config, "sampling_rate", "sample_rate")
    rate = rate if isinstance(rate, int) and 0 < rate <= _MAX_SAMPLES_PER_SECOND else _SAMPLES_PER_SECOND
    takes_waveform_only = not any(name in accepted for name in AUDIO_ARGUMENTS[:-1])
    samples, channels = math.ceil(seconds * rate), setting(model.config, "audio_channels", default=1)
    waveforms = [{"input_values": unknown(*shape)} for shape in ((1, samples), (1, channels, samples))]
    makers: list[Callable[[], Iterable[dict[str, Any]]]] = [lambda: waveforms] if takes_waveform_only else []
    makers += [lambda: _windows(model, seconds), lambda: _extracted(model, seconds, saved)]
    makers += [lambda: _spectrograms(model, seconds), lambda: [] if takes_waveform_only else waveforms]
    for make in makers:
        for outputs in make():
            tensors = as_arguments(outputs, accepted)
            if any(tensor.is_meta for tensor in tensors.values()):
                notes = outputs.get("notes", ())
                mask_name = next((name for name in _MASKS if name in accepted), None)
                if mask_name and mask_name not in tensors and "mask" in outputs:
                    yield Features(tensors | {mask_name: outputs["mask"]}, notes)
                yield Features(tensors, notes)
                if mask_name and outputs.keys() == {"input_values"}:
                    yield Features(tensors | {mask_name: torch.ones(1, 1, dtype=torch.int64).expand(1, samples)})


def _windows(model: Any, seconds: float) -> list[dict[str, Tensor]]:
    """Cut the audio into an encoder's windows, and pad the last."""
    if (window := window_seconds(model)) is None:
        return []
    count, frames = math.ceil(seconds / window), round(window * _FRAMES_PER_SECOND)
    mask = torch.arange(count * frames).view(count, frames) < math.ceil(seconds * _FRAMES_PER_SECOND)
    return [{"input_features": unknown(count, audio_config(model).num_mel_bins, frames), "mask": mask.long()}]


def _extracted(model: Any, seconds: float, saved: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield what the model type's feature extractor makes. Some need libraries that dryfit does without."""
    for extractor_class in feature_extractors(model):
        with suppress(Exception):  # another candidate follows
            bins = setting(audio_config(model), "num_mel_bins", "input_feat_size")
            extractor = extractor_class(**saved or ({"feature_size": bins} if bins else {}))
            rate = min(extractor.sampling_rate, _MAX_SAMPLES_PER_SECOND)
            sound = np.resize(np.sin(np.arange(rate, dtype=np.float32)), math.ceil(seconds * rate))
            outputs = dict(extractor([sound], sampling_rate=rate, truncation=False, return_tensors="pt"))
            mask = outputs.pop("attention_mask", None)  # which a language model would take for its tokens'
            yield outputs if mask is None else outputs | {"mask": mask}


def _spectrograms(model: Any, seconds: float) -> Iterator[dict[str, Any]]:
    stated = (setting(audio_config(model), name) for name in _BINS)
    first_layer = next((part.in_features for part in model.modules() if isinstance(part, nn.Linear)), None)
    for bins in dict.fromkeys(filter(None, (*stated, *_USUAL_BINS, first_layer))):
        # Wider frames are two or more stacked. Two gives the most work.
        rate = _FRAMES_PER_SECOND // (2 if bins > max(_USUAL_BINS) else 1)
        frames, note = math.ceil(seconds * rate), f"Audio is taken as a spectrogram of {rate} frames a second"
        for shape in ((1, frames, bins), (1, bins, frames)):
            yield {"input_features": unknown(*shape), "mask": torch.ones(1, frames, dtype=torch.bool), "notes": (note,)}
