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
from dryfit._ir.trace import NO_CALL, Op, Parameter, Role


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


class Weights:
    """The parameters that have been on the GPU. Any tensor that is trained counts as one."""

    def __init__(self, log: ScriptLog) -> None:
        self.trained: set[int] = set()  # storages
        self._log = log
        self._seen: dict[tuple[int, int], tuple[Parameter, int]] = {}  # by storage and offset

    def note(self, tensor: Any, name: str = "") -> None:
        if (storage := gpu_storage(self._log, tensor)) is None:
            return
        with torch_private.without_function_modes():
            local = local_tensor(tensor)
            key = storage, int(local.storage_offset())
            name = (self._seen[key][0].name if key in self._seen else "") or name
            self._seen[key] = (
                Parameter(name, spec_of(local)._replace(requires_grad=tensor.requires_grad), storage),
                tensor.numel(),
            )
        self._log.roles[storage] = "weight"

    def in_use(self, ops: list[Op]) -> list[tuple[Parameter, int]]:
        """Return those alive when a model last ran, with their sizes over all ranks. A spec says if it is trained."""
        with torch_private.without_function_modes():
            for tensor in (each for each in gc.get_objects() if issubclass(type(each), Tensor)):
                is_trained = gpu_storage(self._log, tensor) in self.trained and tensor.requires_grad and tensor.is_leaf
                if is_trained or isinstance(tensor, nn.Parameter):
                    self.note(tensor)
        working = (
            index for index in reversed(range(len(ops))) if ops[index].call != NO_CALL or ops[index].phase != "forward"
        )
        last = next(working, len(ops) - 1)
        alive = {*self._log.resident, *(storage for op in ops[: last + 1] for storage in op.allocates)}
        alive.difference_update(storage for op in ops[:last] for storage in op.frees)
        return [
            (p._replace(spec=p.spec._replace(requires_grad=p.spec.requires_grad and p.storage in self.trained)), count)
            for _, (p, count) in sorted(self._seen.items())
            if p.storage in alive
        ]
