"""The loop of PyTorch's own parts: a gradient for each weight, DDP or FSDP, and one optimizer over all of them."""

from dryfit._base.errors import WorkloadError
from dryfit._ir.collectives import collective
from dryfit._ir.experts import holders_of
from dryfit._ir.trace import LIFETIME, Kernel, Op, Parameter, TensorSpec, Trace
from dryfit._transform.fsdp.shards import shard_numel
from dryfit._transform.loops.loop import Loop
from dryfit._transform.loops.master_weights import with_master_weights
from dryfit._transform.optimizer import STEP, Update, Updated, as_updated
from dryfit._transform.replication import Buckets, data_parallel, uses_ddp
from dryfit._transform.sharding import shard
from dryfit._workload.mesh import Group, Mesh


def on_one_rank(stored: Trace, mesh: Mesh) -> Trace:
    """Return the pass under ZeRO-2 or nn.DataParallel. DDP leaves it as it is."""
    if mesh.policy.gradients.is_sharded:
        return shard(stored, mesh)
    return data_parallel(stored, mesh) if mesh.in_one_process else stored


class TorchLoop(Loop):
    def distributed(self) -> Trace:
        return on_one_rank(self.stored, self.mesh)

    def set_up(self) -> None:
        check_offloaded_weights(self)
        self._buckets = Buckets(self.edit, self.mesh) if uses_ddp(self.mesh) else None
        if self._buckets:
            self.resident += self._buckets.storages
            self.warnings += self._buckets.warnings
        if self.mesh.policy.gather == "after_update" and self.workload.trainer == "plain":
            self.assumptions.append(
                f"{self.mesh.sharding} is the idea of ZeRO alone. DeepSpeed adds master weights and buffers, "
                "which --trainer transformers or --precision mixed-bf16 counts"
            )

    def micro_batch(self, *, is_first: bool, is_last: bool) -> list[Op]:
        """DDP reduces only in the last micro-batch, as it does under no_sync."""
        ops = self.trace.ops if is_first else self.accumulating
        return self._buckets.synchronized(ops) if self._buckets and is_last else ops

    @property
    def keeps_gradients(self) -> bool:
        return self.workload.keep_grads

    def zero_grad(self) -> list[Op]:
        if not self.workload.keep_grads:
            return [Op(LIFETIME, "forward", frees=self.gradients)]
        zeroed = TensorSpec.flat(sum(self.edit.storages[gradient].gpu_bytes for gradient in self.gradients))
        return [Op(Kernel("aten.zero_", outputs=(zeroed,)), "forward")]

    def update(self) -> Update:
        policy = self.mesh.policy
        if self.workload.trainer == "megatron" and self.mesh.sharding in ("zero2", "zero3"):
            self.warnings.append(
                f"Megatron runs {self.mesh.sharding} through its own FSDP, whose buffers are not modelled. "
                "These figures shard each block as torch's FSDP does"
            )
        tensors = as_updated(self.stored, self.trained)
        if policy.gather == "after_update":  # under FSDP they are shards already
            tensors = [self._slice_of(tensor, p) for tensor, p in zip(tensors, self.trained, strict=True)]
        on_host = any(self.edit.storages[parameter.storage].device != "gpu" for parameter in self.trained)
        update = with_master_weights(self, tensors, has_wide_gradients=policy.gradients.is_sharded, on_host=on_host)
        if policy.gather == "after_update" and update.ops:
            update.ops.extend(self._gathering())
        return update

    def _slice_of(self, tensor: Updated, parameter: Parameter) -> Updated:
        numel = shard_numel(parameter.spec, holders_of(parameter, self.mesh).sharding.ranks)
        return tensor._replace(spec=TensorSpec.dense((numel,), parameter.spec.dtype))

    def _gathering(self) -> list[Op]:
        sizes: dict[Group, int] = {}
        for parameter in self.trained:
            group = holders_of(parameter, self.mesh).sharding
            sizes[group] = sizes.get(group, 0) + parameter.spec.nbytes
        return [STEP.beside(collective("all_gather", size, group)) for group, size in sizes.items() if group.ranks > 1]


def check_offloaded_weights(loop: Loop) -> None:
    if "weights" in loop.workload.offload and not loop.mesh.policy.parameters.is_sharded:
        raise WorkloadError(
            "--offload weights needs a program that gathers weights as they are used. Use --parallel zero3 or fsdp."
        )
