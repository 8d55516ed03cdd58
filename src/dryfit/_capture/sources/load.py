"""Turns MODEL into a Source."""

from contextlib import nullcontext
from functools import partial
from typing import Literal

from torch import nn

from dryfit._base.errors import DryfitError, ModelError
from dryfit._capture.examples import GivenInputs
from dryfit._capture.failures import build_failure
from dryfit._capture.isolation import PROCESS_LOCK
from dryfit._capture.session import weightless
from dryfit._capture.source import Building, Source
from dryfit._capture.sources.factory import FactoryOutput, run_factory
from dryfit._capture.sources.module import add_labels, from_module
from dryfit._capture.sources.uniskip import load_uniskip
from dryfit._capture.sources.vision import load_timm, load_torchvision
from dryfit._models.model_spec import ModelSpec

Weights = Literal["none", "random", "own"]


def load_source(spec: ModelSpec, image: int | None, weights: Weights = "none") -> Source:
    """Build the model with the requested weights. A caller's module, or one that a factory loads, is used as it is."""
    try:
        with PROCESS_LOCK:
            source = _load(spec, image, weights)
    except DryfitError:
        raise
    except (Exception, SystemExit) as error:  # a script may parse its arguments as it is imported
        raise build_failure(spec.name, error) from error
    if spec.args is not None or spec.kwargs is not None:
        source.example = GivenInputs(spec.args, spec.kwargs)
    source.loss = spec.loss or source.loss
    if spec.args is not None or spec.kwargs is not None or spec.kind in ("factory", "module"):
        add_labels(source)
    return source


def _load(spec: ModelSpec, image: int | None, weights: Weights) -> Source:
    building: Building = weightless if weights == "none" else nullcontext
    match spec.kind:
        case "config":
            from dryfit._capture.sources.huggingface import load_huggingface

            return load_huggingface(spec, building, reads_weights=weights == "own")
        case "sentence":
            from dryfit._capture.sources.sentence_transformers import load_sentence_transformer

            return load_sentence_transformer(spec, building, partial(_load, image=image, weights=weights))
        case "diffusers":
            from dryfit._capture.sources.diffusers import load_diffusers

            return load_diffusers(spec, building, reads_weights=weights == "own")
        case "timm":
            return load_timm(spec.content, image, building)
        case "torchvision":
            return load_torchvision(spec.content, image, building)
        case "uniskip":
            return load_uniskip(building)
        case "factory":
            return from_module(*run_factory(spec.content, building))
    if not isinstance(spec.content, nn.Module):
        raise ModelError(f"The model must be a name, a path or an nn.Module, not a {type(spec.content).__name__}.")
    return from_module(FactoryOutput(spec.content), [])
