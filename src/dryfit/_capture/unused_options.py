"""Finds the options that a model has nothing to apply to, so that no result passes them off as modelled."""

from collections.abc import Iterator
from itertools import chain

from torch import nn

from dryfit._base.errors import WorkloadError
from dryfit._capture.examples import parse_input
from dryfit._capture.source import Example
from dryfit._capture.transformers_support import is_transformers_model
from dryfit._workload.workload import Workload


def unused_input_options(workload: Workload, example: Example) -> Iterator[str]:
    """Yield the options that did not shape the example. Refuse an --image that --input contradicts."""
    shapes = [tuple(tensor.shape[1:]) for tensor in example.inputs()]
    uses_input = "input" in example.resolved or any(parse_input(text)[0] in shapes for text in workload.input)
    if workload.input and not uses_input:
        yield "input"
    for name in ("images", "audio"):
        if getattr(workload, name) and name not in example.resolved:
            raise WorkloadError(
                f"{workload.model} is traced with no {name} to size, so --{name} does not apply. Drop it."
            )
    if workload.images == 0 and "image" in example.resolved:
        raise WorkloadError(f"{workload.model} cannot run without an image. Drop --images 0.")
    if workload.image and "image" not in example.resolved:
        if any(len(shape) > 1 and workload.image in shape for shape in shapes):
            return
        if uses_input:
            raise WorkloadError(f"--input has no side of {workload.image}, which --image asks for. Drop one of them.")
        yield "image"


def unused_model_options(workload: Workload, model: nn.Module, example: Example, called_sdpa: bool) -> Iterator[str]:
    """Yield the options that changed nothing in a model that has run."""
    switches = (hasattr(module, "fused_attn") or is_transformers_model(module) for module in model.modules())
    if workload.attention and not (called_sdpa or any(switches)):
        yield "attention"
    tensors = chain(model.parameters(), model.buffers(), example.tensors())
    if workload.channels_last and not any(tensor.dim() in (4, 5) for tensor in tensors):
        yield "channels_last"
