"""One sample's image or audio, as the arguments of a model's forward."""

import inspect
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dryfit._capture.examples import filled
from dryfit._capture.values import define

# What a model may call a processor's output. A tower on its own has other names than the model around it.
_OTHER_NAMES = {
    "pixel_values": ("hidden_states", "pixel_values_images"),
    "image_patches": ("pixel_values",),
    "image_grid_thw": ("grid_thw",),
    "image_merge_sizes": ("merge_sizes",),
    "image_position_ids": ("pixel_position_ids",),
    "input_features": ("audio_input_features", "audio_mel"),
    "input_values": ("hidden_states",),
}


@dataclass(frozen=True)
class Features:
    """Tensors by argument. Those whose values decide nothing, such as pixels, are on the meta device.

    `tokens` is how many placeholders stand for them in the sequence.
    """

    tensors: Mapping[str, Tensor]
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    tokens: int = 0

    def batch(self, size: int, dtype: torch.dtype) -> dict[str, Tensor]:
        """Return the arguments for so many samples, which a collator joins along the first axis."""
        return {name: _repeated(tensor, size, dtype) for name, tensor in self.tensors.items()}

    def warning(self, *warnings: str) -> "Features":
        return replace(self, warnings=self.warnings + warnings)


def forward_parameters(model: Any) -> Mapping[str, inspect.Parameter]:
    parameters = inspect.signature(model.forward).parameters
    return {name: each for name, each in parameters.items() if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}


def as_arguments(outputs: Mapping[str, Any], accepted: Collection[str]) -> dict[str, Tensor]:
    """Return those of a processor's outputs that the model accepts, under the model's names."""
    tensors = {}
    for key, value in outputs.items():
        if name := next((name for name in (key, *_OTHER_NAMES.get(key, ())) if name in accepted), None):
            with suppress(TypeError, ValueError, RuntimeError):  # it is None, or a ragged list
                tensor = torch.as_tensor(value)
                is_content = tensor.is_floating_point() and "mask" not in name
                tensors[name] = torch.empty(tensor.shape, device="meta") if is_content else torch.atleast_1d(tensor)
    return tensors


def _repeated(tensor: Tensor, times: int, dtype: torch.dtype) -> Tensor:
    shape = (times * len(tensor), *tensor.shape[1:])
    dtype = dtype if tensor.is_floating_point() else tensor.dtype
    if tensor.is_meta:
        return torch.empty(shape, dtype=dtype, device="meta")
    if bool((tensor == tensor[:1]).all()):
        return filled(shape, tensor[:1], dtype)
    repeated = torch.empty(shape, dtype=dtype, device="meta")
    define(repeated, lambda _: torch.cat([tensor] * times))
    return repeated
