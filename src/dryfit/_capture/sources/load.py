"""Turns MODEL into a Source."""

import sys
from typing import Any

from torch import nn

from dryfit._capture.sources import examples
from dryfit._capture.sources.factory import Built, run_factory
from dryfit._capture.sources.source import Source
from dryfit._capture.sources.uniskip import load_uniskip
from dryfit._capture.sources.vision import load_timm, load_torchvision
from dryfit._capture.stand_in import main_dtype
from dryfit._record.errors import ModelError
from dryfit._record.model_spec import ModelSpec


def is_transformers_model(model: nn.Module) -> bool:
    # Asking this way spares the import for models that have nothing to do with transformers.
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(model, library.PreTrainedModel)


def load_source(spec: ModelSpec, image: int | None) -> Source:
    source = _load(spec, image)
    if spec.args is not None or spec.kwargs is not None:
        source.example = examples.given(spec.args, spec.kwargs)
    source.loss = spec.loss or source.loss
    return source


def _load(spec: ModelSpec, image: int | None) -> Source:
    match spec.kind:
        case "config":
            from dryfit._capture.sources.huggingface import load_huggingface

            return load_huggingface(spec.name, spec.content)
        case "timm":
            return load_timm(spec.content, image)
        case "torchvision":
            return load_torchvision(spec.content, image)
        case "uniskip":
            return load_uniskip()
        case "factory":
            return _from_module(*run_factory(spec.content))
    if not isinstance(spec.content, nn.Module):
        raise ModelError(f"The model must be a name, a path or an nn.Module, not a {type(spec.content).__name__}.")
    return _from_module(Built(spec.content), [])


def _from_module(built: Built, assumptions: list[str]) -> Source:
    model: Any = getattr(built.model, "_orig_mod", built.model)  # the eager model inside torch.compile's wrapper
    described = model.get_base_model() if hasattr(model, "get_base_model") else model  # and the one inside peft's
    if model is not built.model:
        assumptions.append("The model is under torch.compile, and is estimated as eager unless --compile is given")
    if any(getattr(module, "batch_first", True) is False for module in model.modules()):
        assumptions.append("Some layers have batch_first=False, but the inputs' first axis is taken as the batch")
    if built.args is not None or built.kwargs is not None:
        example = examples.given(built.args, built.kwargs)
    elif is_transformers_model(described):
        from dryfit._capture.sources.huggingface_inputs import example_for

        return Source(
            model, lambda workload: example_for(described, workload, with_labels=False), built.loss, assumptions
        )
    else:
        example = examples.from_flags(model, main_dtype(model))
    return Source(model, example, built.loss, assumptions)
