"""Looks up transformers' own image processors and feature extractors."""

import importlib
from collections.abc import Mapping
from typing import Any

from dryfit._capture.config_settings import nested_configs
from dryfit._capture.media.features import forward_parameters

ByBackend = Mapping[str, str | None]  # an image processor's class names, for Pillow and for torchvision


def family_of(instance: object) -> str:
    """Return the folder of transformers that defines a model or a processor, which is named after a model type."""
    files = (each.__module__.split(".") for each in type(instance).__mro__)
    return next((file[2] for file in files if file[:2] == ["transformers", "models"]), "")


def image_processor_names(model: Any) -> list[ByBackend]:
    table = _image_processor_table()
    takes_grid = not {"grid_thw", "image_grid_thw"}.isdisjoint(forward_parameters(model))
    return _listed(model, table) + ([table["qwen2_vl"]] if takes_grid else [])  # whose form such models took over


def image_processors(model: Any) -> list[Any]:
    """Return the classes that may suit the model, the likeliest first."""
    return list(dict.fromkeys(filter(None, map(_for_best_backend, image_processor_names(model)))))


def named_image_processor(saved: Mapping[str, Any]) -> Any:
    """Return the class that a file names, if it is one of transformers' own."""
    name = str(saved.get("image_processor_type") or saved.get("feature_extractor_type"))
    name = name.removesuffix("Fast").removesuffix("Pil").replace("FeatureExtractor", "ImageProcessor")
    listed = _image_processor_table().values()
    return _for_best_backend(next((names for names in listed if {name, f"{name}Fast"} & set(names.values())), {}))


def feature_extractors(model: Any) -> list[Any]:
    names = _listed(model, _table("feature_extraction_auto", "FEATURE_EXTRACTOR"))
    return list(filter(None, map(_installed, dict.fromkeys(names))))


def whole_processor(model: Any) -> Any:
    return _installed(_table("processing_auto", "PROCESSOR").get(model.config.model_type))


def _table(file: str, kind: str) -> Any:
    return getattr(importlib.import_module(f"transformers.models.auto.{file}"), f"{kind}_MAPPING_NAMES")


def _image_processor_table() -> dict[str, ByBackend]:
    """Return the class names by model type. Early releases of transformers 5 list them as pairs."""
    return {
        kind: dict(zip(("pil", "torchvision"), names, strict=True)) if isinstance(names, tuple) else names
        for kind, names in _table("image_processing_auto", "IMAGE_PROCESSOR").items()
    }


def _listed(model: Any, table: Mapping[str, Any]) -> list[Any]:
    """Return a table's entries for the model's type, for its family, and for the parts inside it."""
    family = family_of(model)
    kinds = [model.config.model_type, family, family.rpartition("_")[0]]  # a variant is named after its original
    kinds += [part.model_type for part in nested_configs(model.config)]
    return [table[kind] for kind in kinds if table.get(kind)]


def _for_best_backend(names: ByBackend) -> Any:
    """Prefer the class that needs only Pillow, so that every installation gives the same answer."""
    return _installed(names.get("pil")) or _installed(names.get("torchvision"))


def _installed(name: str | None) -> Any:
    """Return transformers' class of this name, or None if there is none or it needs a library that is missing."""
    import transformers

    try:
        found = getattr(transformers, name or "", None)
    except ImportError:
        return None
    return None if isinstance(found, transformers.utils.DummyObject) else found
