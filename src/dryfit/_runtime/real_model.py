"""A workload's model and inputs as real tensors, with the caller's own left as they were."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dryfit._capture.adapt import adapt
from dryfit._capture.nested import copy_with_tensors
from dryfit._capture.shape_rules import channels_last_format
from dryfit._capture.sources.source import Example, Source
from dryfit._capture.stand_in import standing_in, weight_dtypes
from dryfit._capture.values import view_of
from dryfit._record.errors import ModelError
from dryfit._record.workload import Workload


@dataclass
class RealTwins:
    """Makes a tensor's counterpart on a device, in the workload's dtype and layout."""

    device: torch.device
    dtype: torch.dtype | None = None
    channels_last: bool = False
    copies_weights: bool = False  # because the run will update them. Buffers and inputs are always copied

    def __call__(self, tensor: Tensor) -> Tensor:
        content = _content_of(tensor) if tensor.is_meta else tensor.detach()
        is_reordered = self.channels_last and tensor.dim() in (4, 5)
        twin = content.to(
            self.device,
            self.dtype if self.dtype and tensor.is_floating_point() else tensor.dtype,
            copy=self.copies_weights or not isinstance(tensor, nn.Parameter),
            memory_format=channels_last_format(tensor) if is_reordered else torch.preserve_format,
        )
        if isinstance(tensor, nn.Parameter):
            parameter = nn.Parameter(twin, requires_grad=tensor.requires_grad)
            vars(parameter).update(vars(tensor))
            return parameter
        return twin.requires_grad_(tensor.requires_grad)


def _content_of(tensor: Tensor) -> Tensor:
    """What the meta tensor is known to hold, or else ordinary numbers."""
    if view := view_of(tensor):
        return view.evaluate().clone()
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return torch.ones_like(tensor, device="cpu")
    scale = 0.02 if isinstance(tensor, nn.Parameter) else 1.0
    return torch.rand_like(tensor, device="cpu").sub_(0.5 if scale < 1 else 0).mul_(scale)


def require_weights(model: nn.Module, name: str) -> None:
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ModelError(f"{name} is on the meta device, and has no weights to run. Pass the model with its weights.")


@contextmanager
def made_real(source: Source, workload: Workload, device: torch.device, *, copies: bool) -> Iterator[Example]:
    """Inside, `source.model` is on the device and adapted to the workload, and the example is ready for it."""
    _, new_dtype = weight_dtypes(source.model, workload.precision)
    twins = RealTwins(device, new_dtype, workload.channels_last, copies)
    example = source.example(workload)
    with standing_in(source.model, twins):
        example.assumptions += adapt(source.model, workload, twins.dtype, device)
        tensors: Any = (example.args, example.kwargs, example.classes)
        example.args, example.kwargs, example.classes = copy_with_tensors(tensors, twins, {})
        yield example
