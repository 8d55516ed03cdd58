"""Materializes a workload's model and inputs on a device, without changing the caller's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from dryfit._base.errors import ModelError
from dryfit._capture.adapt import adapt
from dryfit._capture.config_settings import nested_configs, ordinary_tokens, setting
from dryfit._capture.shape_rules import channels_last_format
from dryfit._capture.source import Example, Source
from dryfit._capture.stand_in import Cast, parameter_like, snapshot, standing_in, weight_dtypes
from dryfit._capture.transformers_support import is_transformers_model, without_peft
from dryfit._capture.values import is_inexact, view_of
from dryfit._workload.workload import Workload

_VARIED_TOKENS = 1024  # enough to reach every expert. Higher ids may stand for images or sounds
# By the original's id, the dtype and the layout. An entry lasts for as long as some run uses it.
SharedWeights = WeakValueDictionary[tuple[int, torch.dtype, torch.memory_format], Tensor]


@dataclass
class _RealTwins:
    """A callable that makes a tensor's counterpart on a device, in the workload's dtype and layout."""

    device: torch.device
    weight_device: torch.device
    cast: Cast
    channels_last: bool
    copies_weights: bool  # because the run will update them. Buffers and inputs are always copied
    shared: SharedWeights

    def __call__(self, tensor: Tensor) -> Tensor:
        dtype = self.cast.dtype_of(tensor)
        is_reordered = self.channels_last and tensor.dim() in (4, 5)
        layout = channels_last_format(tensor) if is_reordered else torch.preserve_format
        if not isinstance(tensor, nn.Parameter):
            twin = _content_of(tensor).to(self.device, dtype, copy=True, memory_format=layout)
            return twin.requires_grad_(tensor.requires_grad)
        key = (id(tensor), dtype, layout)
        if (earlier := self.shared.get(key)) is not None:
            return parameter_like(tensor, earlier.detach().to(self.weight_device))
        twin = _content_of(tensor).to(self.weight_device, dtype, copy=self.copies_weights, memory_format=layout)
        parameter = self.shared[key] = parameter_like(tensor, twin)
        return parameter


def _content_of(tensor: Tensor) -> Tensor:
    """Return real data for a tensor. A meta tensor gets its known value, or else random numbers or ones."""
    if not tensor.is_meta:
        return tensor.detach()
    if view := view_of(tensor):
        return view.evaluate().clone()
    if not is_inexact(tensor.dtype):
        return torch.ones_like(tensor, device="cpu")
    uniform = torch.rand_like(tensor, device="cpu")
    return uniform.sub_(0.5).mul_(0.02) if isinstance(tensor, nn.Parameter) else uniform


def require_weights(model: nn.Module, name: str) -> None:
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ModelError(f"{name} is on the meta device, and has no weights to run. Pass the model with its weights.")


@contextmanager
def materialized(
    source: Source,
    workload: Workload,
    device: torch.device,
    *,
    copies_weights: bool,
    weight_device: torch.device | None = None,
    shared: SharedWeights | None = None,
) -> Iterator[Example]:
    """Put `source.model` on the device, adapted to the workload, and yield example inputs for it."""
    _, new_dtype = weight_dtypes(source.model, workload.precision)
    shared = SharedWeights() if shared is None else shared
    cast = Cast.of(source, new_dtype)
    twins = _RealTwins(device, weight_device or device, cast, workload.channels_last, copies_weights, shared)
    example = source.example(workload)
    # standing_in holds every twin until it ends, and FSDP moves each whole to the GPU before it shards it.
    with standing_in(source.model, twins):
        with_twins = snapshot(source.model)
    with with_twins():
        example.assumptions += adapt(source.model, workload, new_dtype, twins.weight_device)
        tokens = example.kwargs.get("input_ids")
        example.replace_tensors(twins)
        if isinstance(tokens, Tensor) and tokens.is_meta and is_transformers_model(model := without_peft(source.model)):
            _vary_tokens(example.kwargs["input_ids"], model.config)
        yield example


def _vary_tokens(tokens: Tensor, config: Any) -> None:
    """Replace a trace's one repeated token, which would send every position to the same experts.

    The draw is seeded, so that all ranks get the same tokens.
    """
    vocabulary = min(setting(part, "vocab_size", default=_VARIED_TOKENS) for part in nested_configs(config))
    choices = list(takewhile(lambda token: token < min(vocabulary, _VARIED_TOKENS), ordinary_tokens(config)))
    if choices:
        drawn = torch.randint(len(choices), tokens.shape, generator=torch.Generator().manual_seed(0))
        tokens.copy_(torch.tensor(choices)[drawn].to(tokens).where(tokens == choices[0], tokens))
