"""What a trainer's switch for 16 bits comes to once DeepSpeed or FSDP holds the weights."""

from dryfit._workload.deepspeed import in_deepspeeds_precision
from dryfit._workload.habits.passes import PassHabits
from dryfit._workload.mesh import mesh_of, parse_degrees
from dryfit._workload.trainer_defaults import BUILT_ON_TRAINER
from dryfit._workload.workload import Workload


def precision_when_sharded(workload: Workload) -> str | None:
    """Return the precision that runs on the workload's mesh, if its own is what the same config runs unsharded."""
    half = {"bfloat16": "bf16", "float16": "fp16"}.get(workload.compute_dtype)
    mesh = mesh_of(workload)
    if half is None or mesh.sharding is None:
        return workload.precision
    if workload.trainer == "torchtitan" and workload.dtypes.autocasts and mesh.sharding_group.ranks > 1:
        return f"mixed-{half}"
    if workload.trainer not in BUILT_ON_TRAINER:
        return workload.precision
    if mesh.sharding != "fsdp":
        return in_deepspeeds_precision(workload).precision
    is_upcast = workload.precision == half and not workload.lora and PassHabits.of(workload).autocast
    return f"amp-{half}" if is_upcast else workload.precision  # accelerate upcasts the weights that train


def as_resharded(before: Workload, after: Workload) -> Workload:
    """Return `after` in the precision that the trainer's same keys run, if a search has given it other sharding."""
    if after.trainer == "plain" or mesh_of(after).sharding in (None, *parse_degrees(before.parallel or "ddp")):
        return after
    return after.replace(precision=precision_when_sharded(after))
