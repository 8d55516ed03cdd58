"""Follows DDP, whose own C++ reducer runs, and gives SyncBatchNorm the kernels that the meta device lacks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import Logger, Reducer
from torch.nn.parallel import DistributedDataParallel

from dryfit._capture.shape_rules import SHAPE_RULES
from dryfit._dry_run.libraries.replacing import replace
from dryfit._dry_run.script_log import ScriptLog

aten = torch.ops.aten


def follow_ddp(log: ScriptLog) -> None:
    def making_buckets(make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        first, result = len(log.storage_bytes), make(*args, **kwargs)
        log.roles.update(dict.fromkeys(range(first, len(log.storage_bytes)), "gradient"))
        return result

    replace(DistributedDataParallel, "_ddp_init_helper", making_buckets)
    replace(Reducer, "_rebuild_buckets", making_buckets)
    replace(Logger, "set_runtime_stats_and_log", lambda *_: None)  # it would warn that it has no timer
    SHAPE_RULES.update(
        {
            aten.batch_norm_stats.default: lambda batch, *_: _for_each_channel(batch, 2),
            aten.batch_norm_gather_stats_with_counts.default: lambda batch, *_: _for_each_channel(batch, 2),
            aten.batch_norm_elemt.default: lambda batch, *_: torch.empty_like(batch),
            aten.batch_norm_backward_reduce.default: _backward_sums,
            aten.batch_norm_backward_elemt.default: lambda _, batch, *__: torch.empty_like(batch),
        }
    )


def _for_each_channel(batch: Tensor, count: int) -> tuple[Tensor, ...]:
    dtype = torch.promote_types(batch.dtype, torch.float32)
    return tuple(batch.new_empty(batch.shape[1], dtype=dtype) for _ in range(count))


def _backward_sums(_: Tensor, batch: Tensor, __: Tensor, ___: Tensor, weight: Tensor | None, *____: bool) -> Any:
    gradients = (None if weight is None else torch.empty_like(weight) for _ in range(2))
    return (*_for_each_channel(batch, 2), *gradients)
