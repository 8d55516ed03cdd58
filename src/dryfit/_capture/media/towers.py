"""Finds the form in which a model takes an image or audio, by trying each candidate on it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from dryfit._base.errors import DryfitError, ModelError, summarize
from dryfit._capture.config_settings import ordinary_token
from dryfit._capture.examples import filled
from dryfit._capture.media import probe
from dryfit._capture.media.features import Features, forward_parameters
from dryfit._capture.media.images import image_candidates
from dryfit._capture.media.required_inputs import required_inputs
from dryfit._capture.media.sequence import Modality, Span, placeholder_token, token_inputs
from dryfit._capture.media.sounds import AUDIO_ARGUMENTS, audio_candidates

_ARGUMENTS: dict[Modality, tuple[str, ...]] = {
    "image": ("pixel_values", "image_pixel_values", "flattened_patches", "pixel_values_images"),
    "audio": AUDIO_ARGUMENTS,
}
_PROBE_LENGTH = 13  # a length that nothing in a tower is likely to have


class UnknownForm(ModelError):
    """The model took an image or audio in none of the forms that were tried."""


class Towers:
    """Prepares a model's images and audio. Each size is worked out once, since a search asks many times."""

    def __init__(self, model: Any, side_files: Mapping[str, Any]) -> None:
        self._model, self._side_files = model, side_files
        self._accepted = forward_parameters(model)
        self._found: dict[tuple[Modality, float, int], Features] = {}

    def takes(self, modality: Modality) -> bool:
        """Return whether the model has an argument for this modality, and its config does not leave the tower out."""
        part = "vision_config" if modality == "image" else "audio_config"
        is_left_out = getattr(self._model.config, part, True) is None
        return not is_left_out and any(name in self._accepted for name in _ARGUMENTS[modality])

    def needs(self, modality: Modality) -> bool:
        """Return whether the model cannot run without this modality."""
        parameters = (self._accepted[name] for name in _ARGUMENTS[modality] if name in self._accepted)
        return any(parameter.default is parameter.empty for parameter in parameters)

    @property
    def joins_tokens(self) -> bool:
        """Whether the model reads text together with images or audio, as opposed to beside them, like CLIP."""
        modalities = [modality for modality in _ARGUMENTS if self.takes(modality)]
        has_placeholder = any(placeholder_token(self._model.config, each) is not None for each in modalities)
        reads_text = "input_ids" in self._accepted and "return_loss" not in self._accepted and bool(modalities)
        return reads_text and (has_placeholder or self._model.can_generate())

    def images(self, side: int, count: int = 1) -> Features:
        return self._first_taken(
            "image", side, count, lambda: image_candidates(self._model, side, count, self._side_files)
        )

    def audio(self, seconds: float) -> Features:
        return self._first_taken("audio", seconds, 1, lambda: audio_candidates(self._model, seconds, self._side_files))

    def _first_taken(
        self, modality: Modality, size: float, count: int, candidates: Callable[[], Iterable[Features]]
    ) -> Features:
        key, errors = (modality, size, count), []
        if key not in self._found:
            for features in candidates():
                try:
                    self._found[key] = replace(features, tokens=self._placeholders(modality, features, count))
                    break
                except DryfitError:
                    raise
                except Exception as error:
                    errors.append(error)
            else:
                what = f"an image of {size}×{size}" if modality == "image" else f"{size:g} s of audio"
                cause = f" ({summarize(errors[0])})" if errors else ""
                message = f"{type(self._model).__name__} could not be given {what}{cause}"
                raise UnknownForm(message) from next(iter(errors), None)
        return self._found[key]

    def _placeholders(self, modality: Modality, features: Features, count: int) -> int:
        """Return how many placeholders the features take. Raise if the model does not take them at all."""
        model = self._model
        if not self.joins_tokens:
            batch = 2 if modality == "audio" else 1  # or a convolution would take one waveform's batch for its channel
            probe.check_runs(model, self._completed(features.batch(batch, model.dtype), batch))
            return 0
        media = features.batch(1, model.dtype)
        tokens, _ = token_inputs(model.config, self._accepted, media, [Span(modality, 2)], (1, _PROBE_LENGTH))
        inputs = self._completed(media | tokens, 1)
        has_placeholder = placeholder_token(model.config, modality) is not None
        try:
            rows = probe.merged_rows(model, inputs)
        except Exception:  # it may have stumbled over the count of placeholders
            if not has_placeholder or not (rows := probe.feature_rows(model, modality, inputs)):
                raise
        if rows is None and has_placeholder:
            rows = probe.feature_rows(model, modality, inputs)
        return rows or 0

    def _completed(self, inputs: dict[str, Tensor], batch: int) -> dict[str, Tensor]:
        text = filled((batch, _PROBE_LENGTH), ordinary_token(self._model.config))
        inputs = {name: text for name in ("input_ids", "decoder_input_ids") if name in self._accepted} | inputs
        return inputs | required_inputs(self._model, inputs, batch)
