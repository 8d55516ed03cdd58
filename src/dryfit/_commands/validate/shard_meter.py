"""Counts live tensors under FSDP, on a device that has no allocator to ask."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from dryfit._capture import torch_private
from dryfit._commands.memory.meters import StorageMeter


class ShardMeter(StorageMeter):
    """A meter that counts a DTensor's local shard, and sees FSDP empty a gathered weight, which no op shows."""

    def __init__(self, device: torch.device, existing: Iterable[Tensor]) -> None:
        with torch.no_grad():
            super().__init__(device, [t.to_local() if isinstance(t, DTensor) else t for t in existing])
        self._weights: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # DTensor then runs the op on its shards, which comes back here
        for value in torch_private.tree_leaves(args):
            if type(value) is torch.nn.Parameter:
                self._weights[id(value)] = value
        self._count(list(self._weights.values()))
        return super().__torch_dispatch__(func, types, args, kwargs)
