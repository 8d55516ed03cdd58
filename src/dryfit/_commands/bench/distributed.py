"""Wraps a model's passes for torch.compile, DDP, FSDP or a pipeline."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dryfit._base.errors import WorkloadError
from dryfit._capture.fsdp import batch_norms_of, blocks_of, end_units
from dryfit._capture.losses import loss_of
from dryfit._capture.module_calls import ModelTree
from dryfit._ir.sharding_units import EMBEDDING_FACT, HEAD_FACT
from dryfit._runtime.passes import Passes, optimizer_for
from dryfit._workload.mesh import dtypes_of, mesh_of

_AGREEMENT_TIMEOUT = timedelta(seconds=60)


def slowest_rank_seconds(seconds: float, device: torch.device) -> float:
    agreed = torch.tensor(seconds, dtype=torch.float64, device=device)
    dist.all_reduce(agreed, dist.ReduceOp.MAX)
    return agreed.item()


def require_all_ranks_out_of_memory() -> None:
    """Raise unless every rank ran out of memory, since any other would hang in a collective."""
    try:
        apart: Any = dist.new_group(backend="gloo", timeout=_AGREEMENT_TIMEOUT)
        dist.barrier(apart)
    except RuntimeError as error:
        raise WorkloadError(
            "Only some ranks ran out of memory, so the others cannot go on. Use a smaller --batch, or more --gpus."
        ) from error
    dist.destroy_process_group(apart)


def distribute(passes: Passes, cuts: Sequence[str]) -> Passes:
    workload, mesh = passes.workload, mesh_of(passes.workload)
    if mesh.pipeline > 1:
        return _PipelinePasses(passes, cuts)
    if mesh.sharding:
        _shard(passes)
    elif mesh.replicate > 1 and workload.mode == "train":
        passes.model = nn.parallel.DistributedDataParallel(
            passes.model, find_unused_parameters=_has_unused_parameters(passes)
        )
    if workload.compile and workload.mode == "generate":
        passes.model.forward = torch.compile(passes.model.forward)
    elif workload.compile:
        passes.model = torch.compile(passes.model, dynamic=False)
    return passes


def _has_unused_parameters(passes: Passes) -> bool:
    """Return whether some parameter gets no gradient. DDP must be told of that, and is slower for it."""
    with passes.settings():
        passes.forward_backward()
    has_unused = any(parameter.requires_grad and parameter.grad is None for parameter in passes.parameters())
    passes.model.zero_grad()
    return has_unused


def _shard(passes: Passes) -> None:
    """Apply FSDP as the estimator models it: accelerate's units, gathered in 16 bits under mixed precision."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    dtypes, policy = dtypes_of(passes.workload), MixedPrecisionPolicy()
    mesh = init_device_mesh(passes.device.type, (dist.get_world_size(),))
    tree = ModelTree(passes.model)
    ends = end_units(tree)
    if passes.workload.chunked_loss:  # a unit's weights would be freed after the first chunk's backward
        ends.pop(HEAD_FACT, None)
    batch_norms = batch_norms_of(tree) if dtypes.has_master_copy else []
    for norm in batch_norms:  # their statistics are fp32 buffers, which FSDP does not cast
        fully_shard(norm, mesh=mesh, reshard_after_forward=False)
    if dtypes.has_master_copy:
        policy = MixedPrecisionPolicy(getattr(torch, dtypes.parameter), reduce_dtype=getattr(torch, dtypes.reduction))
    for module in (*blocks_of(tree), *ends.get(EMBEDDING_FACT, ())):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    if head := [module for module in ends.get(HEAD_FACT, ()) if module not in batch_norms]:
        fully_shard(head, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    fully_shard(passes.model, mesh=mesh, mp_policy=policy)


class _PipelinePasses(Passes):
    """The passes of a pipeline, each of which runs all the micro-batches."""

    def __init__(self, whole: Passes, cuts: Sequence[str]) -> None:
        from dryfit._runtime.pipeline import schedule_for

        super().__init__(whole.model, whole.example, whole.workload, whole.device, whole.custom_loss)
        example, count = self.example, self.workload.micro_batches_per_step
        call = (self.model, cuts, self.workload, example.args, example.kwargs)
        self._forward_only = schedule_for(*call, None, None, self.device)
        self._training = (
            schedule_for(*call, self._loss_of, None, self.device) if self.workload.mode == "train" else None
        )
        example.replace_tensors(lambda tensor: tensor.to(self.device))
        inputs = example.inputs() if dist.get_rank() == 0 else []
        self._inputs = [torch.cat([tensor] * count) for tensor in inputs]
        self._targets = torch.zeros(count, device=self.device)  # the loss has its own, and torch wants some

    def add_optimizer(self, *, foreach: bool | None = None) -> None:
        """Add the optimizer without loss scaling, since the schedule runs backward itself."""
        self.optimizer = optimizer_for(self.parameters(), self.workload, foreach=foreach)

    def _loss_of(self, output: Any, _: Tensor) -> Tensor:
        first: Tensor = output if isinstance(output, Tensor) else output[0]
        is_own_loss = first.dim() == 0 and self.custom_loss is None
        return first if is_own_loss else loss_of(output, self.example, self.custom_loss)

    def parameters(self) -> Iterator[nn.Parameter]:
        yield from self._forward_only.parameters()

    def forward(self) -> None:
        with self.autocast():
            self._forward_only.step(*self._inputs, return_outputs=False)

    def forward_backward(self) -> None:
        assert self._training is not None
        self.zero_grad()
        with self.autocast():
            self._training.step(*self._inputs, target=self._targets, return_outputs=False)

    def step(self) -> None:
        (self.forward if self._training is None else self.forward_backward)()
        if self.optimizer is not None:
            self.optimizer.step()
