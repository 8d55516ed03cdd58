"""Follows FSDP1 and FSDP2, which free a gathered weight by resizing its storage, and hide the whole model's size."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dryfit._capture import torch_private
from dryfit._capture.operators import by_name, describe, tensors_of
from dryfit._containment.imports import when_imported
from dryfit._dry_run.libraries.replacing import replace
from dryfit._dry_run.ranks import received
from dryfit._dry_run.ranks.patching import after
from dryfit._dry_run.roles import gpu_storage, mark
from dryfit._dry_run.script_calls import ScriptCalls
from dryfit._dry_run.script_log import ScriptLog
from dryfit._transform.editing import copy_kernel

_SCALAR_BYTES = 8


class _Sharded(NamedTuple):
    numel: int  # over all ranks
    holders: tuple[int, ...]  # the ids of the tensors by which an optimizer may train it


class Fsdp:
    def __init__(self, log: ScriptLog, calls: ScriptCalls) -> None:
        self.degree = 1
        self.offloads = False
        self.storages: set[int] = set()  # of shards and gathered copies, which `params` counts instead
        self._log, self._calls = log, calls
        self._sharded: dict[tuple[int, int], _Sharded] = {}
        self._optimized: set[int] = set()

    def start(self) -> None:
        replace(torch.UntypedStorage, "resize_", self._resize)
        when_imported("torch.distributed.fsdp", self._patch)

    def _patch(self, _: Any) -> None:
        first = sys.modules["torch.distributed.fsdp._flat_param"]
        after(self._note_flat_parameter, "unshard", first.FlatParamHandle)
        second = sys.modules["torch.distributed.fsdp._fully_shard._fsdp_param"]
        after(self._note_parameter, "init_unsharded_param", second.FSDPParam)
        after(lambda handle: self._note_offload(handle._offload_params), "__init__", first.FlatParamHandle)
        replace(second.FSDPParam, "_init_sharded_param", self._shard)
        register_optimizer_step_pre_hook(self._note_optimizer)

    def _shard(self, shard: Callable[..., Any], parameter: Any, *args: Any, **kwargs: Any) -> Any:
        self._note_offload(parameter.offload_to_cpu)
        return shard(parameter, *args, **kwargs)

    def _note_offload(self, offloads: bool) -> None:
        """Keep shards hollow on the host, where the optimizer would else really run on them."""
        if offloads:
            self.offloads, self._calls.max_real_bytes = True, _SCALAR_BYTES

    @property
    def params(self) -> int:
        return sum(each.numel for each in self._sharded.values())

    @property
    def trainable_params(self) -> int:
        return sum(each.numel for each in self._sharded.values() if self._optimized.intersection(each.holders))

    def _resize(self, resize: Callable[..., Any], storage: Any, nbytes: int) -> Any:
        earlier_bytes, result = storage.nbytes(), resize(storage, nbytes)
        if storage.device.type == "meta" and nbytes != earlier_bytes:
            with torch_private.without_function_modes(), torch_private.unrecorded():
                whole = torch.empty(0, dtype=torch.uint8, device="meta").set_(storage)
                was_sharded = gpu_storage(self._log, whole) in self.storages
                self._log.reallocate(whole)
                if was_sharded:
                    self._note_storages(whole)
        return result

    def _note_storages(self, *tensors: Any) -> None:
        self.storages.update(storage for each in tensors if (storage := gpu_storage(self._log, each)) is not None)
        mark(self._log, tensors, "weight")

    def _note_flat_parameter(self, handle: Any) -> None:
        flat = handle.flat_param
        self._note_storages(flat, flat._local_shard)
        self.degree = max(self.degree, handle.world_size if handle.uses_sharded_strategy else 1)
        for index, numel in enumerate(flat._numels):
            holder = flat._params[index] if flat._params else flat
            self._sharded.setdefault((id(handle), index), _Sharded(numel, (id(holder),)))

    def _note_parameter(self, parameter: Any) -> None:
        shard = parameter.sharded_param
        self._note_storages(shard, *parameter.all_gather_outputs)
        self.degree = max(self.degree, getattr(parameter.mesh_info, "shard_mesh_size", 1))
        self._sharded[id(parameter), 0] = _Sharded(shard.numel(), (id(shard),))

    def _note_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        self._optimized.update(id(weight) for weight in weights if weight.requires_grad)

    def run_copy(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one of FSDP2's own operators, each of which copies many tensors into a flat buffer or out of one."""
        named, name = by_name(op, args, kwargs), describe(op).short_name
        result = op(*args, **kwargs) if name == "all_gather_copy_in" else None
        written = tensors_of(result)[:1] or tensors_of(named.get("out", args[0]))
        if not all(tensor.is_meta for tensor in written):
            return result or op(*args, **kwargs)
        for tensor in written:
            received.forget(tensor)
        kernel = copy_kernel(sum(tensor.nbytes for tensor in written))
        self._log.append(kernel, (self._log.storage_of(tensors_of(args[0])[0]),), written[:1])
        return result
