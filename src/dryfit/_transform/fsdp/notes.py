"""What FSDP refuses, and what a result says of how it was modelled."""

from collections.abc import Iterator

from dryfit._base.errors import WorkloadError
from dryfit._ir.module_tree import ROOT, frozen_parts
from dryfit._ir.sharding_units import Units
from dryfit._ir.trace import Trace
from dryfit._transform.fsdp.held_inputs import may_hold_inputs
from dryfit._transform.fsdp.shards import Shards
from dryfit._workload.habits.fsdp import FsdpHabits, exchanges_once_a_step
from dryfit._workload.mesh import mesh_of
from dryfit._workload.pass_dtypes import returns_fp32_outputs
from dryfit._workload.workload import Workload


def check_options(workload: Workload) -> None:
    if "optimizer" in workload.offload and "weights" not in workload.offload:
        raise WorkloadError(
            "FSDP offloads the optimizer only together with the weights. "
            "Use --offload optimizer,weights, or --parallel zero2 or zero3."
        )
    if "weights" in workload.offload and workload.optimizer.endswith("8bit"):
        raise WorkloadError(
            f"FSDP's offload updates on the CPU, and {workload.optimizer} is for weights on the GPU. "
            "Use --optimizer adamw-fused."
        )
    habits = FsdpHabits.of(workload)
    if habits.fsdp_version == 1 and workload.uses_bitsandbytes and not habits.fsdp_shards_4bit:
        raise WorkloadError(
            "FSDP1 raises on weights that are stored as integers. Set bnb_4bit_quant_storage: bfloat16."
        )


def assumptions_of(trace: Trace, units: Units, shards: Shards) -> Iterator[str]:
    workload, held, mesh = trace.workload, shards.by_unit, mesh_of(trace.workload)
    blocks = held.keys() - {ROOT, units.embedding, units.head} - units.batch_norms
    ends = ", one for the embedding" if units.embedding in held else ""
    ends += ", one for the head" if units.head in held else ""
    name = "FSDP1" if shards.is_first_version else "FSDP"
    listed = f"{name} has a unit for each of {len(blocks)} blocks{ends} and one for the rest"
    if exchanges_once_a_step(workload, mesh):
        yield f"{listed}. In a pipeline it keeps a stage's weights and gradients whole until the step ends"
    elif mesh.sharding_group.ranks == 1:
        yield f"{listed}. On one rank it only copies them"
    else:
        yield f"{listed}, and prefetches one unit"
    if workload.accumulate > 1 and not shards.habits.fsdp_sync_each_batch and mesh.pipeline == 1:
        yield "Gradients stay whole on the GPU until the last micro-batch; accelerate's sync_each_batch shards them"
    if shards.habits.fsdp_inside_checkpoints and may_hold_inputs(trace, shards):
        yield (
            "FSDP1 holds each block's input and its gradient until backward ends, as before transformers 4.52. "
            "Later releases do not, which --habit fsdp_inside_checkpoints=false predicts"
        )
    if frozen_parts(trace):
        yield "Only the denoiser is sharded; each GPU holds the pipeline's other models whole"
    if units.batch_norms:
        yield "Each batch norm is sharded as its own unit in fp32, since it raises with 16-bit weights under FSDP"
    if shards.habits.fsdp_shards_4bit and any(storage.unsharded_bytes for storage in trace.storages):
        yield "FSDP shards only parameters, so each GPU keeps bitsandbytes' scales, or GPTQ's or AWQ's weights, whole"
    if workload.dtypes.autocasts and workload.mode == "train":
        reduction = "float32" if shards.habits.fsdp_reduce_fp32 else workload.compute_dtype
        yield (
            f"FSDP gathers weights in {workload.compute_dtype} and reduces gradients in {reduction}, with autocast on. "
            "DDP keeps both in float32, so the two differ in their numerics"
        )
    if shards.are_offloaded:
        yield "FSDP keeps the shards of weights, gradients and optimizer state on the host, and updates on the CPU"


def warnings_of(trace: Trace, shards: Shards) -> Iterator[str]:
    if not shards.habits.fsdp_shards_4bit and any(storage.unsharded_bytes for storage in trace.storages):
        yield "Every GPU keeps the quantized weights whole. With bnb_4bit_quant_storage: bfloat16 FSDP shards them"
    workload = trace.workload
    if may_hold_inputs(trace, shards) and not shards.habits.fsdp_inside_checkpoints:
        yield (
            "Before transformers 4.52, FSDP1 with adapters and reentrant checkpoints, then the default, needs up to "
            "twice the checkpoints' memory. --habit fsdp_inside_checkpoints=true predicts that"
        )
    if returns_fp32_outputs(workload) and workload.precision in ("bf16", "fp16") and not trace.has_adapters:
        yield (
            f"These figures hold with the trainer's {workload.precision} off. With it on, accelerate keeps the shards "
            f"and their state in fp32, which --precision mixed-{workload.precision} predicts"
        )
    if shards.are_offloaded:
        yield "No run on a GPU has checked these figures for FSDP's offload; dry runs of torch's own code have"
