"""Prepares a picture with transformers' own image processor, which knows how a model resizes, tiles and cuts it."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dryfit._base.errors import ModelError, WorkloadError, install_line, summarize
from dryfit._capture.config_settings import nested_setting, setting
from dryfit._capture.examples import unknown
from dryfit._capture.media.features import Features, as_arguments, forward_parameters
from dryfit._capture.media.processor_classes import (
    family_of,
    image_processor_names,
    image_processors,
    named_image_processor,
    whole_processor,
)
from dryfit._capture.media.processor_files import saved_settings

MAX_SIDE = 4096  # the processor works on real pixels
USUAL_SIDE = 1024  # for a tower that has no size of its own

# A processor's settings that must match the model's, with the names that configs have for them.
_FROM_CONFIG = {
    "patch_size": ("patch_size",),
    "encoder_patch_size": ("patch_size",),
    "temporal_patch_size": ("temporal_patch_size",),
    "merge_size": ("spatial_merge_size", "merge_size"),
    "pooling_kernel_size": ("pooling_kernel_size",),
    "image_grid_pinpoints": ("image_grid_pinpoints",),
    "max_image_tiles": ("max_num_tiles",),
    "downsample_factor": ("downsample_factor",),
    "downsample_mode": ("downsample_mode",),
}
_TILE_SIZES = ("crop_size", "max_image_size", "tile_size", "size")  # the first that a processor has is one tile's


def vision_config(model: Any) -> Any:
    return nested_setting(model.config, "vision_config", "visual_config", default=model.config)


def own_side(model: Any) -> int | None:
    """Return the side of the images that the tower was made for, if its config says."""
    size = setting(vision_config(model), "image_size")
    size = max(size) if isinstance(size, list | tuple) else size
    return size if isinstance(size, int) and size > 0 else None


def image_candidates(model: Any, side: int, count: int, side_files: Mapping[str, Any]) -> Iterator[Features]:
    """Yield the forms that a sample's images may take, the best informed first. The model decides among them."""
    if side > MAX_SIDE:
        raise WorkloadError(f"An image processor takes sides up to {MAX_SIDE:,}, and not {side:,}. Lower --image.")
    accepted, vision = forward_parameters(model), vision_config(model)
    file, saved = saved_settings(side_files, "image_processor")
    classes = image_processors(model)
    warnings = []
    if saved:
        with suppress(StopIteration):
            processor_class = next(filter(None, (named_image_processor(saved), *classes)))
            try:
                _check_sizes(file, saved)
                yield Features(_processed(model, processor_class.from_dict(dict(saved)), side, count))
            except ModelError:
                raise
            except Exception as error:
                warnings.append(f"{file} could not be used ({summarize(error)}), so images are prepared without it")
        warnings = warnings or [f"{file} does not suit the model, so images are prepared without it"]
    made = []
    for processor_class in classes:
        with suppress(Exception):  # another candidate follows
            settings = _settings_from_config(model, processor_class(), side)
            _check_sizes("The config", settings)
            note = f"No preprocessor_config.json was read, so {_plain_name(processor_class)} has its defaults"
            made.append(Features(_processed(model, processor_class(**settings), side, count), (note,), (*warnings,)))
    yield from sorted(made, key=lambda features: -len(features.tensors))
    if not classes and image_processor_names(model):
        warnings.append(
            f"The image processor needs torchvision, so no image is cut into tiles. {install_line('vision')}"
        )
    pixels = (setting(vision, "num_channels", default=3), *[own_side(model) or side] * 2)
    shapes = [(count, *pixels), (1, count, *pixels)]
    if isinstance(patch := setting(vision, "patch_size"), int) and patch > 0:  # as flat patches
        shapes.append((1, count * math.ceil(pixels[1] / patch) ** 2, pixels[0] * patch**2))
    for shape in shapes:
        tensors = as_arguments({"pixel_values": unknown(*shape)}, accepted)
        yield Features(tensors, ("Each image goes through the tower whole, with no tiles",), (*warnings,))


def processor_side(model: Any) -> int | None:
    """Return the side that the model type's image processor resizes to by default, if it has one."""
    for processor_class in image_processors(model):
        size = getattr(processor_class, "crop_size", None) or getattr(processor_class, "size", None)
        if isinstance(size, Mapping) and (side := size.get("height") or size.get("shortest_edge")):
            return int(side)
    return None


def _plain_name(processor_class: Any) -> str:
    return str(processor_class.__name__).removesuffix("Pil")


def _settings_from_config(model: Any, default: Any, side: int) -> dict[str, Any]:
    """Return the settings that make a default processor suit the model."""
    settings = {}
    for name, in_config in _FROM_CONFIG.items():
        value = setting(vision_config(model), *in_config) or nested_setting(model.config, *in_config)
        if value and type(getattr(default, name, None)) is type(value):
            settings[name] = value
    if hasattr(default, "temporal_patch_size"):
        settings.setdefault("temporal_patch_size", 1)  # a tower that joins frames says so
    size = dict(default.size or {})
    if hasattr(default, "merge_size"):  # its sizes are bounds on the area, which checkpoints set far apart
        return settings | (
            {"size": {"shortest_edge": 1, "longest_edge": MAX_SIDE**2}} if "shortest_edge" in size else {}
        )
    is_borrowed = family_of(default) != family_of(model)
    sizes = {name: value for name in _TILE_SIZES if (value := getattr(default, name, None))}
    wanted = own_side(model) or (side if is_borrowed else None)
    if wanted and sizes:
        tile = next(iter(sizes.values()))
        scale = wanted / (tile if isinstance(tile, int) else max(dict(tile).values()))
        for name, value in sizes.items():
            is_number = isinstance(value, int)
            settings[name] = (
                round(value * scale) if is_number else {k: round(v * scale) for k, v in dict(value).items()}
            )
    return settings


def _check_sizes(source: str, settings: Mapping[str, Any]) -> None:
    """Refuse sizes at which the processor would fill this machine's memory."""
    is_area = "merge_size" in settings or "max_pixels" in settings
    for name, value in settings.items():
        for key, size in value.items() if isinstance(value, Mapping) else [(name, value)]:
            is_size = name.endswith(("size", "patches", "tiles", "crops", "min_pixels")) and isinstance(
                size, int | float
            )
            limit = MAX_SIDE**2 if is_area or "pixels" in key else 4 * MAX_SIDE
            if is_size and size > limit and not (is_area and key in ("longest_edge", "max_pixels")):
                raise ModelError(f"{source} sets {name} to {size:,}, over the limit of {limit:,}. Correct it.")


def _processed(model: Any, processor: Any, side: int, count: int) -> dict[str, Tensor]:
    options = _options_of_processor(model, processor)

    def sample(images: int) -> dict[str, Tensor]:
        pictures = [np.full((side, side, 3), 128, dtype=np.uint8)] * images
        outputs = processor([pictures], return_tensors="pt", input_data_format="channels_last", **options)
        return as_arguments(outputs, forward_parameters(model))

    one = sample(1)
    if not any(tensor.is_meta for tensor in one.values()):
        raise ValueError(f"{type(processor).__name__} makes no pixels that the model takes")
    if count == 1:
        return one
    return {name: _extended(one[name], tensor, count) for name, tensor in sample(2).items()}


def _options_of_processor(model: Any, processor: Any) -> dict[str, Any]:
    """Return what the model's whole processor passes to its image processor, such as InternVL's wish for tiles."""
    options = dict(getattr(whole_processor(model), "images_kwargs", None) or {})
    options.pop("return_tensors", None)
    merged = setting(model.config, "spatial_merge_size")
    if merged and hasattr(processor, "patch_size") and not hasattr(processor, "merge_size"):  # Mistral 3
        options["patch_size"] = merged * vision_config(model).patch_size
    return options


def _extended(one: Tensor, two: Tensor, count: int) -> Tensor:
    """Return a tensor for `count` images, given those for one and for two. Processing them all could take gigabytes."""
    axis = next((axis for axis, size in enumerate(one.shape) if size != two.shape[axis]), None)
    return one + (two - one) * (count - 1) if axis is None else torch.cat([one] * count, axis)
