"""Asks a model's library what its quantizers would leave alone, so that a trace can be quantized without it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from dryfit._capture.live_bitsandbytes import unpacked_settings
from dryfit._capture.module_calls import ModelTree
from dryfit._capture.transformers_support import is_transformers_model
from dryfit._ir.quantization_facts import PRETRAINED_FACT, SUBCLASSES_FACT, Pretrained

# The settings that name modules as the checkpoint does.
_NAMING_SETTINGS = (
    "modules_to_not_convert",
    "llm_int8_skip_modules",
    "ignored_layers",
    "ignore",
    "exclude_modules",
    "quantized_layers",
    "block_name_to_quantize",
)


def quantization_facts(tree: ModelTree) -> dict[str, Any]:
    subclasses = {
        kind.__name__: base.__name__
        for kind in dict.fromkeys(map(type, tree.instances))
        for base in (nn.Linear, nn.Embedding)
        if issubclass(kind, base) and kind is not base
    }
    described = [model.model_dump(mode="json", exclude_defaults=True, fallback=str) for model in pretrained_in(tree)]
    return {PRETRAINED_FACT: described, SUBCLASSES_FACT: subclasses}


def pretrained_in(tree: ModelTree) -> list[Pretrained]:
    """Return the outermost models of transformers and diffusers, and then the rest if bitsandbytes is in it."""
    models: list[Pretrained] = []
    rest = []
    for module, instance in zip(tree.modules, tree.instances, strict=True):
        if any(not model.name or module.name.startswith(f"{model.name}.") for model in models):
            continue
        if is_transformers_model(instance):
            models.append(_as_unpacked(module.name, instance.modules()) or _of_transformers(module.name, instance))
        elif any(base.__module__.startswith("diffusers.models.modeling_") for base in type(instance).__mro__):
            models.append(_as_unpacked(module.name, instance.modules()) or _of_diffusers(module.name, instance))
        else:
            rest.append(instance)
    return [*models, own] if (own := _as_unpacked("", rest)) else models


def _as_unpacked(name: str, modules: Iterable[nn.Module]) -> Pretrained | None:
    settings = unpacked_settings(modules)
    return Pretrained(name=name, quantization=settings, is_unpacked=True) if settings else None


def _of_transformers(name: str, model: Any) -> Pretrained:
    from transformers.quantizers import base, quantizers_utils

    stated = stated_quantization(model.config)
    default_skips = None
    with suppress(AttributeError, IndexError, NotImplementedError):  # a user's subclass may be only half set up
        default_skips = sorted(base.get_keys_to_not_convert(model))
    kinds = {type(module).__name__ for module in model.modules()}
    return Pretrained(
        name=name,
        quantization=stated,
        is_converted=bool(getattr(model, "is_quantized", False)),
        default_skips=default_skips,
        skips_by_prefix=not quantizers_utils.should_convert_module("gate_proj", ["gate"]),
        kept_in_fp32=sorted(model._keep_in_fp32_modules or ()),
        renamed=dict(_renamings(model, stated)) if stated else {},
        unstacked_by={
            kind: [method.value for method in patch["quantization_methods"]]
            for kind, patch in base.MODULES_TO_PATCH_FOR_QUANTIZATION.items()
            if kind in kinds
        },
    )


def _of_diffusers(name: str, model: Any) -> Pretrained:
    """diffusers has no head to skip."""
    kept = sorted(model._keep_in_fp32_modules or ())
    return Pretrained(name=name, quantization=_stated(model.config), default_skips=(), kept_in_fp32=kept)


def stated_quantization(config: Any) -> dict[str, Any] | None:
    """Return the quantization settings in a transformers config, or else in its text config."""
    return _stated(config) or _stated(config.get_text_config(decoder=True))


def _stated(config: Any) -> dict[str, Any] | None:
    stated: Any = getattr(config, "quantization_config", None)
    if hasattr(stated, "to_dict"):
        stated = stated.to_dict()
    if not stated:
        return None
    return dict(stated) if isinstance(stated, Mapping) else {"quant_method": str(stated)}


def _renamings(model: Any, stated: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the names in the settings that transformers changes as it loads the checkpoint, with what they become."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    for setting in filter(None, map(stated.get, _NAMING_SETTINGS)):
        for entry in map(str, setting if isinstance(setting, list | tuple | dict) else [setting]):
            name = entry.removeprefix("re:")
            key = f"{name}."  # some rules end in the dot that follows a module's name
            for rule in renamings:
                key, _ = rule.rename_source_key(key)
            if key != f"{name}.":
                yield entry, entry.removesuffix(name) + key.removesuffix(".")
