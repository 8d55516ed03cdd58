"""Records a kernel that torch does not have as one op. Its scratch memory is among its outputs, and dies at once."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

import torch
from torch import Tensor

from dryfit._capture import torch_private
from dryfit._capture.operators import spec_of
from dryfit._capture.traced_gpu import TRACED_GPU
from dryfit._ir.trace import Kernel, TensorSpec

Gradients = tuple[Tensor | None, ...]


def blank(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a tensor that belongs to the trace only once `record` names it as an output."""
    with torch_private.without_function_modes(), torch_private.unrecorded():
        return torch.empty(shape, dtype=dtype, device="meta")


def blank_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    with torch_private.without_function_modes(), torch_private.unrecorded():
        return torch.empty_like(tensor, dtype=dtype)


def blanks_like(*tensors: Tensor | None) -> Gradients:
    """Return a gradient for each operand, or None for one that was left out."""
    return tuple(None if tensor is None else blank_like(tensor) for tensor in tensors)


def with_unit_stride(tensor: Tensor, *axes: int) -> Tensor:
    """Return the tensor if one of these axes is its innermost, and otherwise the copy that a kernel would need."""
    return tensor if any(tensor.stride(axis) == 1 for axis in axes) else tensor.contiguous()


def record(name: str, inputs: Mapping[str, Tensor | None], outputs: Iterable[Tensor | None], **arguments: int) -> None:
    """Add an op to the trace, as `dryfit.NAME` unless its name has a namespace. Operands that are None are left out."""
    log = TRACED_GPU.get().log
    read = {key: tensor for key, tensor in inputs.items() if tensor is not None}
    written = [tensor for tensor in outputs if tensor is not None]
    with torch_private.without_function_modes():
        output_specs = tuple(spec_of(tensor)._replace(requires_grad=False) for tensor in written)
        kernel = _kernel(name, tuple(map(spec_of, read.values())), tuple(read), output_specs, **arguments)
        log.append(kernel, tuple(map(log.storage_of, read.values())), written)


@lru_cache(maxsize=1024)
def _kernel(
    name: str, inputs: tuple[TensorSpec, ...], names: tuple[str, ...], outputs: tuple[TensorSpec, ...], **arguments: int
) -> Kernel:
    return Kernel(name if "." in name else f"dryfit.{name}", inputs, names, outputs, arguments)
