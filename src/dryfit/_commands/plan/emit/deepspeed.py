"""Configures DeepSpeed as nearly like dryfit's ZeRO as it allows, and never so that it needs more than the card has.

dryfit models ZeRO over autocast, with no master copy. DeepSpeed (`runtime/zero/stage_1_and_2.py`) always clones each
GPU's shard of the weights for the optimizer, copies its shard of the gradients, and keeps two buckets.
"""

from typing import Any, NamedTuple

from dryfit._base.errors import WorkloadError
from dryfit._commands.plan.emit.job import EmittedJob
from dryfit._ir.folding import parameter_counts
from dryfit._report import units

_BUCKET_ELEMENTS = 25_000_000  # its default of 5e8 would take 4 GB


class DeepSpeed(NamedTuple):
    config: dict[str, Any]
    warning: str


def deepspeed_of(job: EmittedJob) -> DeepSpeed:
    workload, dtypes, trained = job.workload, job.workload.dtypes, parameter_counts(job.trace)[1]
    # In pure fp16 it also keeps the master weights, the gradients and the optimizer's state in fp32.
    shard_bytes = {"bfloat16": 4, "float16": 14}.get(dtypes.parameter, 8) * trained // job.mesh.shard
    extra_bytes = shard_bytes + 2 * 4 * min(_BUCKET_ELEMENTS, trained)
    spare_bytes = job.gpu.usable_bytes - job.set_up.peak_reserved_bytes
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": workload.micro_batch,
        "gradient_accumulation_steps": workload.accumulate,
        "train_batch_size": job.global_batch,
        "gradient_clipping": "auto",
        "zero_optimization": {
            "stage": 2 if job.mesh.policy.gradients.is_sharded else 1,
            "overlap_comm": True,
            "reduce_bucket_size": min(_BUCKET_ELEMENTS, trained),
            "allgather_bucket_size": _BUCKET_ELEMENTS,
        },
        "bf16": {"enabled": False},
        "fp16": {"enabled": False},
    }
    mode = {"bfloat16": "bf16", "float16": "fp16"}.get(dtypes.compute)
    if extra_bytes > spare_bytes and not (dtypes.autocasts and mode):
        raise WorkloadError(
            f"DeepSpeed needs up to {units.size(extra_bytes)} more than this plan, which leaves "
            f"{units.size(spare_bytes)}. Use --parallel fsdp, or a smaller --batch."
        )
    if extra_bytes > spare_bytes and mode:  # 2 + 20/N bytes a parameter, against the plan's 4 + 16/N or more
        config[mode] = {"enabled": True}
        return DeepSpeed(
            config,
            f"DeepSpeed runs in its own {mode} mode, with fp32 master weights, since its buffers would not fit beside "
            "autocast. That takes less memory than planned, and its speed and rounding differ",
        )
    if dtypes.autocasts:
        config["torch_autocast"] = {"enabled": True, "dtype": dtypes.compute}
    elif mode == "bf16":
        config[mode] = {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
    elif mode:
        config[mode] = {"enabled": True}
    return DeepSpeed(
        config,
        f"DeepSpeed's own buffers take up to {units.size(extra_bytes)} a GPU more than planned, which still fits",
    )
