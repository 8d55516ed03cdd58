"""Describes a module that the caller or a factory built: its inputs, and the labels of a transformers model."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from dryfit._capture import torch_private
from dryfit._capture.diffusion.support import is_diffusers_model
from dryfit._capture.examples import GivenInputs, from_flags
from dryfit._capture.source import Example, Source
from dryfit._capture.sources.factory import FactoryOutput
from dryfit._capture.stand_in import main_dtype
from dryfit._capture.transformers_support import is_transformers_model, without_peft
from dryfit._workload.workload import Workload


def from_module(built: FactoryOutput, assumptions: list[str]) -> Source:
    model: Any = getattr(built.model, "_orig_mod", built.model)  # the eager model inside torch.compile's wrapper
    described = without_peft(model)
    if model is not built.model:
        assumptions.append("The model is under torch.compile, and is estimated as eager unless --compile is given")
    if any(vars(module).get("batch_first") is False for module in model.modules()):
        assumptions.append("Some layers have batch_first=False, but the inputs' first axis is taken as the batch")
    example: Callable[[Workload], Example]
    if built.args is not None or built.kwargs is not None:
        example = GivenInputs(built.args, built.kwargs)
    elif is_transformers_model(described):
        example = _transformers_inputs(described, with_labels=False)
    else:
        example = from_flags(model, main_dtype(model))
    is_compiled = model is not built.model or torch_private.is_compiled(model)
    source = Source(model, example, built.loss, assumptions, is_compiled=is_compiled)
    if not isinstance(example, GivenInputs):
        _describe_by_library(source)
    return source


def _transformers_inputs(model: Any, *, with_labels: bool) -> Callable[[Workload], Example]:
    def example(workload: Workload) -> Example:
        from dryfit._capture.huggingface_inputs import example_for  # which a caller with inputs need not wait for

        return example_for(model, workload, with_labels=with_labels)

    return example


def _describe_by_library(source: Source) -> None:
    libraries = {base.__module__.partition(".")[0] for base in type(source.model).__mro__}
    if is_diffusers_model(source.model):
        from dryfit._capture.sources.diffusers import describe_diffusers_model

        describe_diffusers_model(source)
    elif "sentence_transformers" in libraries and isinstance(source.model, nn.Sequential):
        from dryfit._capture.sources.sentence_transformers import describe_sentence_transformer

        describe_sentence_transformer(source)


def add_labels(source: Source) -> None:
    """Give a transformers model labels to train on, unless the caller has given a loss."""
    model = without_peft(source.model)
    if source.loss is not None or not is_transformers_model(model):
        return
    if isinstance(source.example, GivenInputs):
        source.example = _LabelledInputs(source.example.args, source.example.kwargs, model=model)
    else:
        source.example = _transformers_inputs(model, with_labels=True)


@dataclass(frozen=True)
class _LabelledInputs(GivenInputs):
    """The caller's inputs to a transformers model, with labels if they have none."""

    model: Any = None

    def __call__(self, workload: Workload) -> Example:
        example = super().__call__(workload)
        accepted = inspect.signature(self.model.forward).parameters
        named = dict(zip(accepted, example.args, strict=False)) | example.kwargs
        if workload.mode == "train":
            from dryfit._capture.huggingface_inputs import labels_for

            labels = labels_for(self.model, accepted, Example(kwargs=named), example.resolved["batch"])
            if all(named.get(name) is None for name in labels.keys() - {"attention_mask"}):
                example.kwargs |= {name: value for name, value in labels.items() if name not in named}
        return example
