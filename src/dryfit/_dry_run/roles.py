"""Says what the GPU's storages hold, and counts the parameters, since a script names no model."""

import gc
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from dryfit._capture import torch_private
from dryfit._capture.operators import spec_of
from dryfit._capture.values import cell_of
from dryfit._dry_run.script_log import ScriptLog
from dryfit._dry_run.torch_internals import local_tensor
from dryfit._ir.trace import Parameter, Role


def gpu_storage(log: ScriptLog, tensor: Any) -> int | None:
    """Return the storage that holds a tensor on the GPU, or None if it is elsewhere."""
    with torch_private.without_function_modes():
        if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor) and local_tensor(tensor).is_meta:
            return cell_of(local_tensor(tensor)).storage if log.has(local_tensor(tensor)) else None
    return None


def mark(log: ScriptLog, tensors: Iterable[Any], role: Role) -> None:
    for tensor in tensors:
        if (storage := gpu_storage(log, tensor)) is not None:
            log.roles[storage] = role


def live_parameters(log: ScriptLog, names: dict[int, str], trained: set[int]) -> list[tuple[Parameter, int]]:
    """Return the parameters on the GPU, each with its size over all ranks. Any tensor that is trained is one.

    `names` and `trained` go by storage. A parameter's spec says whether it is trained.
    """
    found: dict[tuple[int, int], tuple[Parameter, int]] = {}
    with torch_private.without_function_modes():
        for tensor in (each for each in gc.get_objects() if issubclass(type(each), Tensor)):
            storage = gpu_storage(log, tensor)
            if storage is None or not (isinstance(tensor, nn.Parameter) or (storage in trained and tensor.requires_grad)):
                continue
            if tensor.is_leaf:
                log.roles[storage], local = "weight", local_tensor(tensor)
                spec = spec_of(local)._replace(requires_grad=storage in trained and tensor.requires_grad)
                parameter = Parameter(names.get(storage, ""), spec, storage)
                found[storage, int(local.storage_offset())] = parameter, tensor.numel()
    return [found[key] for key in sorted(found)]
