"""Lets DTensor work out its shardings unrecorded, and finds the degree of tensor parallelism."""

from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

from dryfit._containment.imports import when_imported
from dryfit._dry_run.libraries.replacing import replace
from dryfit._dry_run.ranks.patching import unrecorded
from dryfit._dry_run.script_log import ScriptLog

_PRODUCTS = ("mm", "addmm", "bmm", "linear", "matmul", "_grouped_mm", "_scaled_mm")


class DTensors:
    def __init__(self, log: ScriptLog) -> None:
        self.degree = 1
        self._log = log

    def start(self) -> None:
        when_imported("torch.distributed.tensor._sharding_prop", self._patch)
        when_imported("torch.distributed.tensor._random", _without_random_offsets)

    def _patch(self, module: Any) -> None:
        for name in ("propagate_op_sharding_non_cached", "_propagate_tensor_meta_non_cached"):
            replace(module.ShardingPropagator, name, self._propagate)

    def _propagate(self, propagate: Callable[..., Any], propagator: Any, call: Any) -> Any:
        """Try an op on fake tensors of the whole size, which no GPU ever holds."""
        if call.op.overloadpacket.__name__ in _PRODUCTS and self._log.phase == "forward":
            self.degree = max(self.degree, *(spec.num_shards for spec in call.args_spec))
        return unrecorded(propagate, propagator, call)


def _without_random_offsets(module: Any) -> None:
    """Replace the tracker that gives each shard its own offset into the GPU's random numbers."""
    module._rng_tracker = SimpleNamespace(
        distribute_region_enabled=False, _distribute_region=lambda *_, **__: nullcontext()
    )
