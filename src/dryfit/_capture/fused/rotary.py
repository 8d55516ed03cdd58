"""Runs the functions that apply rotary embeddings as kernels that work in place and save only their tables."""

import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dryfit._capture import torch_private
from dryfit._capture.operators import fingerprint, tensors_of
from dryfit._capture.scans.recording import Gradients, record

_NAME = re.compile(r"_?apply_\w*(rotary|rope)\w*")


class _Rotation(torch.autograd.Function):
    """The op leaves out the tables, which are small beside the heads, so that it is placed as its one operand is."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, *tables: Tensor) -> Tensor:
        ctx.save_for_backward(*tables)
        record("rotary", {"heads": heads}, [heads])
        return heads.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        record("rotary_backward", {"gradient": gradient}, [gradient])
        return gradient, *(None for _ in ctx.needs_input_grad[1:])


def rotary_functions(model: nn.Module) -> Iterator[tuple[Any, str]]:
    """Yield each file that defines a part of the model, with the name of a rotary function in it."""
    names = {kind.__module__ for module in model.modules() for kind in type(module).__mro__}
    for file in filter(None, map(sys.modules.get, sorted(names))):
        yield from ((file, name) for name, value in vars(file).items() if _NAME.fullmatch(name) and callable(value))


def fused_rotary(plain: Callable[..., Any], on_use: Callable[[], None]) -> Callable[..., Any]:
    """Return a function that is fused wherever the plain one answers with tensors like its first arguments."""
    answers: dict[Any, tuple[list[torch.Size], bool]] = {}

    def run(*args: Any, **kwargs: Any) -> Any:
        given = tensors_of([*args, *kwargs.values()])
        # The files are shared with other threads, whose models are real. One such function may also call another.
        if not (given and given[0].is_meta and torch_private.is_recording()):
            return plain(*args, **kwargs)
        key = fingerprint(given, [])
        if key not in answers:
            with torch.no_grad(), torch_private.without_function_modes(), torch_private.unrecorded():
                answer = plain(*args, **kwargs)
            answers[key] = [tensor.shape for tensor in tensors_of(answer)], isinstance(answer, Tensor)
        shapes, is_single = answers[key]
        rotated, tables = given[: len(shapes)], given[len(shapes) :]
        if not shapes or [heads.shape for heads in rotated] != shapes or any(table.requires_grad for table in tables):
            return plain(*args, **kwargs)
        on_use()
        outputs = tuple(_Rotation.apply(heads, *tables) for heads in rotated)
        return outputs[0] if is_single else outputs

    return run
