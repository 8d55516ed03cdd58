"""Example inputs for models that do not describe their own."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dryfit._base.errors import ModelError, WorkloadError
from dryfit._capture.batch_axes import Reading, batch_of, with_batch
from dryfit._capture.nested import as_arguments, tensors_outside_caches
from dryfit._capture.source import Example
from dryfit._capture.values import define_constant, is_inexact
from dryfit._workload.option import flag
from dryfit._workload.trainer_defaults import TRAINER_DEFAULTS
from dryfit._workload.workload import Workload

_DTYPE_SPELLINGS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int": "int64"}
DEFAULT_IMAGE_SIDE = 224


def filled(shape: Sequence[int], content: Any, dtype: torch.dtype = torch.int64) -> Tensor:
    """Return a meta tensor with a known value: a number, or anything that broadcasts to its shape."""
    tensor = torch.empty(tuple(shape), dtype=dtype, device="meta")
    define_constant(tensor, content)
    return tensor


def unknown(*shape: int) -> Tensor:
    """Return a float32 meta tensor whose value is unknown."""
    return torch.empty(shape, device="meta")


def parse_input(text: str) -> tuple[tuple[int, ...], torch.dtype | None]:
    """Parse SHAPE[:DTYPE], such as 3x224x224 or 128:int64."""
    shape_text, _, dtype_text = text.strip().lower().partition(":")
    sizes = re.split(r"\s*[x×,]\s*", shape_text.strip("()[], "))
    dtype = getattr(torch, _DTYPE_SPELLINGS.get(dtype_text, dtype_text), None)
    if not all(size.isdecimal() and 0 < int(size) < 2**40 for size in sizes):
        raise WorkloadError(f"--input cannot be {text!r}. Give one sample's shape, such as 3x224x224 or 128:int64.")
    if dtype_text and not isinstance(dtype, torch.dtype):
        raise WorkloadError(f"--input {text}: {dtype_text!r} is not a dtype. Try float32, bfloat16, int64 or bool.")
    return tuple(map(int, sizes)), dtype


def from_input_flags(workload: Workload, float_dtype: torch.dtype) -> tuple[Tensor, ...]:
    inputs = []
    for shape, dtype in map(parse_input, workload.input):
        shape, dtype = (workload.micro_batch, *shape), dtype or float_dtype
        inputs.append(torch.empty(shape, dtype=dtype, device="meta") if is_inexact(dtype) else filled(shape, 1, dtype))
    return tuple(inputs)


def image_channels(model: nn.Module) -> int:
    return next((module.in_channels for module in model.modules() if isinstance(module, nn.Conv2d)), 3)


def from_flags(model: nn.Module, float_dtype: torch.dtype) -> Callable[[Workload], Example]:
    """Return a function that makes inputs from --input, --image or --seq."""

    def example(workload: Workload) -> Example:
        if workload.input:
            return Example(from_input_flags(workload, float_dtype))
        if workload.image:
            image = unknown(workload.micro_batch, image_channels(model), workload.image, workload.image)
            return Example((image.to(float_dtype),))
        if workload.seq:
            return Example((filled((workload.micro_batch, workload.seq), 1),))
        raise ModelError(
            f"The inputs of {workload.model} are not known. Give --input SHAPE[:DTYPE], --image SIDE or --seq TOKENS; "
            "or pass args=(...) in Python, or return (model, args) from the factory."
        )

    return example


@dataclass(frozen=True)
class GivenInputs:
    """A function that makes inputs from the caller's own, resized along the batch axis if needed."""

    args: Any
    kwargs: dict[str, Any] | None
    reading: Reading = "first axis"

    def __call__(self, workload: Workload) -> Example:
        for name in ("input", "image"):
            if getattr(workload, name):
                raise WorkloadError(f"The model came with its inputs, so {flag(name)} cannot apply. Drop one of them.")
        call = (as_arguments(self.args), dict(self.kwargs or {}))
        tensors, own_batch = tensors_outside_caches(call), batch_of(call)
        batch = workload.batch or own_batch
        is_text = bool(tensors) and tensors[0].dim() == 2 and tensors[0].dtype in (torch.int64, torch.int32)
        resolved = {"batch": batch, "seq": tensors[0].shape[1] if is_text else workload.seq}
        if workload.seq not in (None, resolved["seq"]):
            raise WorkloadError(f"The model came with inputs of {resolved['seq']} tokens. Drop --seq, or change them.")
        if batch == own_batch:
            return Example(*call, resolved=resolved)
        (args, kwargs), assumptions, warnings = with_batch(call, batch, self.reading)
        return Example(args, kwargs, resolved=resolved, assumptions=assumptions, warnings=warnings)


def needless_seq(workload: Workload, why: str, other_flags: str) -> WorkloadError:
    """Return the refusal of a length for a model that takes none. Some trainers give one unasked."""
    if "seq" in TRAINER_DEFAULTS[workload.trainer]:
        return WorkloadError(
            f"{workload.model} {why}, and --trainer {workload.trainer} trains on text. Use --trainer transformers."
        )
    return WorkloadError(f"{workload.model} {why}, so --seq does not apply. Use {other_flags}.")
