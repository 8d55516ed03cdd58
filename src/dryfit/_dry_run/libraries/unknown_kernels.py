"""Records a kernel that dryfit does not know. The result names it, and times it by the bytes of its tensors."""

from collections.abc import Mapping, Sequence
from functools import cache

from torch import Tensor

from dryfit._capture import torch_private
from dryfit._capture.operators import spec_of
from dryfit._capture.values import cell_of
from dryfit._dry_run.script_log import ScriptLog
from dryfit._ir.trace import Kernel, TensorSpec


def record_unknown(log: ScriptLog, name: str, read: Mapping[str, Tensor], written: Sequence[Tensor]) -> None:
    """Add the op to the trace. What it writes has no known value from now on."""
    with torch_private.without_function_modes():
        written = [tensor for tensor in written if tensor.is_meta]
        outputs = tuple(spec_of(tensor)._replace(requires_grad=False) for tensor in written)
        kernel = _kernel(name, tuple(map(spec_of, read.values())), tuple(read), outputs)
        log.append(kernel, tuple(map(log.storage_of, read.values())), written)
        for tensor in written:
            cell_of(tensor).recipe = None


@cache
def _kernel(
    name: str, inputs: tuple[TensorSpec, ...], names: tuple[str, ...], outputs: tuple[TensorSpec, ...]
) -> Kernel:
    return Kernel(name, inputs, names, outputs)
