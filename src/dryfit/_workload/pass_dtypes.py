"""What a trainer's habits make of a pass, given the precision, the quantization and the mesh."""

from collections.abc import Hashable

from dryfit._workload.habits.fsdp import FsdpHabits
from dryfit._workload.habits.passes import PassHabits
from dryfit._workload.mesh import dtypes_of, mesh_of
from dryfit._workload.trainer_defaults import BUILT_ON_TRAINER
from dryfit._workload.workload import Workload


def is_cast_by_deepspeed(workload: Workload) -> bool:
    """Return whether Trainer hands the model to DeepSpeed, which casts all of it and uses no autocast."""
    return workload.trainer in BUILT_ON_TRAINER and (mesh_of(workload).sharding or "").startswith("zero")


def autocasts(workload: Workload) -> bool:
    """Return whether forward runs under autocast. Trainer's bf16 turns it on even over 16-bit weights."""
    dtypes = dtypes_of(workload)
    is_under_fsdp1 = workload.dtypes.has_master_copy and FsdpHabits.of(workload).fsdp_version == 1
    is_in_16_bits = workload.dtypes.master != "float32" or is_under_fsdp1  # which accelerate wraps as any other model
    return dtypes.autocasts or (
        is_in_16_bits and PassHabits.of(workload).autocast and not is_cast_by_deepspeed(workload)
    )


def returns_fp32_outputs(workload: Workload) -> bool:
    """Return whether accelerate converts the model's outputs to fp32, as it does wherever it adds autocast."""
    return workload.trainer in BUILT_ON_TRAINER and autocasts(workload)


def has_fp32_adapters(workload: Workload, *, is_quantized: bool) -> bool:
    """Return whether forward reads LoRA's adapters in fp32, and not in the dtype of the other weights."""
    if workload.dtypes.has_master_copy or is_cast_by_deepspeed(workload):
        return False
    wanted = PassHabits.of(workload).adapter_dtype
    return wanted == "fp32" or (wanted == "model-if-quantized" and not is_quantized)


def fuses_adapters(workload: Workload) -> bool:
    """Return whether axolotl's LoRA kernels run. It leaves them off for 8-bit weights, DPO and GRPO."""
    return PassHabits.of(workload).fused_lora and workload.objective == "sft" and workload.quant != "int8"


def dependence_on_later_stages(workload: Workload) -> Hashable:
    """Return what the functions above read of the options that are otherwise no part of a trace's key."""
    if workload.trainer == "plain" and not workload.habit:
        return None
    return is_cast_by_deepspeed(workload), workload.uses_bitsandbytes, workload.quant == "int8"
