"""When ZeRO means DeepSpeed's own loop, and the precision that then runs."""

from dryfit._workload.habits.update import DEEPSPEED_HABITS
from dryfit._workload.mesh import mesh_of
from dryfit._workload.precision import Precision
from dryfit._workload.trainer_defaults import BUILT_ON_TRAINER
from dryfit._workload.workload import Workload

STAGES = {"zero1": 1, "zero2": 2, "zero3": 3}
_MIXED: dict[str, Precision] = {"bfloat16": "mixed-bf16", "float16": "mixed-fp16"}


def runs_deepspeed(workload: Workload) -> bool:
    """Return whether DeepSpeed runs the workload. A plain zero1 or zero2 that asks for nothing of its own does not."""
    stage = STAGES.get(mesh_of(workload).sharding or "")
    if not stage or workload.trainer == "megatron":
        return False
    is_tuned = not DEEPSPEED_HABITS.isdisjoint(workload.habit_names)
    asks_for_it = stage == 3 or workload.dtypes.has_master_copy or offloads_state(workload) or is_tuned
    return workload.trainer != "plain" or asks_for_it


def offloads_state(workload: Workload) -> bool:
    return "optimizer" in workload.offload or "weights" in workload.offload


def in_deepspeeds_precision(workload: Workload) -> Workload:
    """Return the workload as it runs: DeepSpeed casts the model to 16 bits, and keeps fp32 master weights."""
    mixed = _MIXED.get(workload.compute_dtype, workload.precision)
    return workload.replace(precision=mixed) if mixed != workload.precision and runs_deepspeed(workload) else workload


def with_offloading_stage(workload: Workload) -> Workload:
    """Return the workload with the stage of ZeRO that its offloading needs, if it names no parallelism."""
    if workload.parallel is None and "weights" in workload.offload:
        return workload.replace(parallel="zero3")
    if workload.parallel is None and "optimizer" in workload.offload and workload.trainer in BUILT_ON_TRAINER:
        return workload.replace(parallel="zero2")
    return workload
