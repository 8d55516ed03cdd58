"""The shapes that a denoiser works on: its noisy sample, its patches and its prompt."""

import inspect
import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dryfit._base.errors import ModelError, WorkloadError
from dryfit._capture.config_settings import setting
from dryfit._capture.diffusion.sizes import CLIP_TOKENS, Sizes, is_video_model
from dryfit._capture.examples import filled, unknown

HOW_TO_GIVE_INPUTS = (
    "Pass that model alone with its arguments: as kwargs= in Python, or as (model, args, kwargs) from file.py:factory"
)

# A denoiser that must be told where its patches lie takes them as a sequence.
_PLACES_OF_PATCHES = frozenset({"img_ids", "img_shapes", "video_coords", "position_ids"})
# What no signature or config tells.
_FRAMES_BEFORE_CHANNELS = re.compile("CogVideoX|ConsisID|SpatioTemporal|AnyFlow")
_CHANNELS_LAST = re.compile("Kandinsky[5-9S]")
_JOINS_CLIP_TOKENS = re.compile("SD3")


@dataclass
class Batch:
    """A denoiser's batch of `rows` samples, each with a prompt of `prompt_tokens`."""

    model: Any
    rows: int
    sizes: Sizes
    prompt_tokens: int

    def not_known(self, what: str) -> ModelError:
        return ModelError(f"dryfit cannot make {what} for {type(self.model).__name__}. {HOW_TO_GIVE_INPUTS}.")

    @cached_property
    def accepted(self) -> dict[str, inspect.Parameter]:
        parameters = inspect.signature(self.model.forward).parameters
        return {name: each for name, each in parameters.items() if each.kind == each.POSITIONAL_OR_KEYWORD}

    @property
    def required(self) -> list[str]:
        return [name for name, each in self.accepted.items() if each.default is each.empty]

    def stated(self, *names: str, default: Any = None) -> Any:
        return setting(self.model.config, *names, default=default)

    @property
    def is_sequence(self) -> bool:
        return not _PLACES_OF_PATCHES.isdisjoint(self.accepted) and "hidden_states_masks" not in self.accepted

    @cached_property
    def channels(self) -> int:
        stem = getattr(self.model, "base_conv_in", None)
        if not (channels := self.stated("in_channels", "in_visual_dim", default=getattr(stem, "in_channels", None))):
            raise self.not_known(next(iter(self.accepted)))
        return int(channels)

    @cached_property
    def grid(self) -> tuple[int, int, int]:
        """The frames, height and width that the denoiser is given. A pipeline may fold 2x2 patches into channels."""
        compression, patch = self.sizes.compression, self.stated("patch_size", "all_patch_size", default=1)
        is_folded = self.is_sequence and self.sizes.frames is None and self.channels != compression.channels
        fold = 2 if is_folded or (compression.is_patched and self.channels != compression.channels) else 1
        multiple = compression.side * fold * (1 if self.is_sequence else patch if isinstance(patch, int) else patch[-1])
        if self.sizes.height % multiple or self.sizes.width % multiple:
            raise WorkloadError(
                f"{type(self.model).__name__} takes pictures whose sides are multiples of {multiple} pixels, and "
                f"{self.sizes.height}x{self.sizes.width} is not. Change --image or --input."
            )
        (height, width), together = self.sizes.latent_sides, self.stated("patch_size_t", default=1)
        return math.ceil(self.sizes.latent_frames / together) * together, height // fold, width // fold

    @property
    def patches(self) -> int:
        return math.prod(self.grid) // (1 if self.is_sequence else int(self.stated("patch_size", default=1)) ** 2)

    @property
    def sample(self) -> Any:
        if self.is_sequence:
            return self.floats(self.patches, self.channels)
        if not (is_video_model(self.model) or "f_patch_size" in self.accepted):
            return self.floats(self.channels, *self.grid[1:])
        if _FRAMES_BEFORE_CHANNELS.search(type(self.model).__name__):
            return self.floats(self.grid[0], self.channels, *self.grid[1:])
        if _CHANNELS_LAST.search(type(self.model).__name__):  # a condition and its mask may follow the latents
            return self.floats(*self.grid, 2 * self.channels + 1 if self.stated("visual_cond") else self.channels)
        return self.floats(self.channels, *self.grid)

    @property
    def text_tokens(self) -> int:
        return self.prompt_tokens + (CLIP_TOKENS if _JOINS_CLIP_TOKENS.search(type(self.model).__name__) else 0)

    def floats(self, *shape: int | None) -> Any:
        """Return a batch of tensors of this shape, or None if the config lacks one of the sizes."""
        return None if None in shape else unknown(self.rows, *filter(None, shape))

    def ones(self, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return filled((self.rows, *shape), 1, dtype)

    def if_stated(self, name: str, value: Any) -> Any:
        return value if self.stated(name) else None
