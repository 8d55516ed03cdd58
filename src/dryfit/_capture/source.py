"""A loaded model, with the means to make its example inputs."""

import importlib
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from dryfit._base.errors import ModelError, install_line
from dryfit._capture.nested import copy_with_tensors, tensors_outside_caches
from dryfit._workload.workload import Workload

Building = Callable[[], AbstractContextManager[Any]]  # what a model is built under: without weights, or for real


@dataclass
class Example:
    """One batch of inputs, to be passed as model(*args, **kwargs)."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    classes: Tensor | None = None  # targets for cross-entropy
    resolved: dict[str, Any] = field(default_factory=dict)  # workload fields that the model decided
    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    advice: str = "Check --batch, --seq, --image or --input"  # in case the model raises on them

    def inputs(self) -> list[Tensor]:
        return tensors_outside_caches((self.args, self.kwargs))

    def tensors(self) -> list[Tensor]:
        """Return the input and target tensors."""
        return tensors_outside_caches((self.args, self.kwargs, self.classes))

    def replace_tensors(self, twin: Callable[[Tensor], Tensor]) -> None:
        self.args, self.kwargs, self.classes = copy_with_tensors((self.args, self.kwargs, self.classes), twin)


@dataclass
class Source:
    """A loaded model with its example-input function and its loss."""

    model: nn.Module
    example: Callable[[Workload], Example]
    loss: Callable[[Any], Tensor] | None = None
    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    # The ids of the tensors that stay in fp32 when the model is loaded in a 16-bit dtype.
    kept_in_fp32: Callable[[torch.dtype], Collection[int]] = lambda _: ()
    is_compiled: bool = False  # whether the caller has put the model under torch.compile

    def include(self, part: "Source") -> None:
        """Take on what was learnt in loading a part of the model."""
        self.assumptions += part.assumptions
        self.warnings = list(dict.fromkeys([*self.warnings, *part.warnings]))
        earlier = self.kept_in_fp32
        self.kept_in_fp32 = lambda dtype: {*earlier(dtype), *part.kept_in_fp32(dtype)}


def import_extra(package: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ModelError(f"This needs {package}. {install_line(extra)}") from error
