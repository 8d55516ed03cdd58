"""Finds the settings of a checkpoint's image processor or feature extractor among its side files."""

from collections.abc import Mapping
from typing import Any, Literal

Part = Literal["image_processor", "feature_extractor"]

# preprocessor_config.json holds either part, or in an omni model both at once.
_TELLING_KEYS: dict[Part, tuple[str, ...]] = {
    "image_processor": ("image_processor_type", "size", "image_mean", "patch_size", "max_pixels"),
    "feature_extractor": ("sampling_rate", "feature_size"),
}


def saved_settings(side_files: Mapping[str, Any], part: Part) -> tuple[str, Mapping[str, Any]]:
    """Return the file that describes this part, and its settings. They are empty if there is none."""
    whole = side_files.get("processor_config.json") or {}
    for name in (part, "audio_processor") if part == "feature_extractor" else (part,):
        if isinstance(whole.get(name), Mapping):
            return "processor_config.json", _without_code(whole[name])
    own = side_files.get("preprocessor_config.json") or {}
    return "preprocessor_config.json", _without_code(own) if own.keys() & set(_TELLING_KEYS[part]) else {}


def _without_code(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in ("auto_map", "device")}
