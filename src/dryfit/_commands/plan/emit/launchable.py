"""Refuses the workloads that the emitted job cannot run."""

from dryfit._base.errors import WorkloadError
from dryfit._workload.consumer import (
    FIRST_RELEASE_OPTIONS,
    LENGTH_OPTIONS,
    MEDIA_OPTIONS,
    PIPELINE_OPTIONS,
    Consumer,
    Ignored,
)
from dryfit._workload.mesh import parse_degrees
from dryfit._workload.workload import Workload

TRAINER_OPTIMIZERS = {
    "adamw": "adamw_torch",
    "adam": "adamw_torch",  # Trainer's weight decay is 0 unless it is set
    "adamw-fused": "adamw_torch_fused",
    "adamw-8bit": "adamw_bnb_8bit",
    "sgd": "sgd",
}
_LAUNCHABLE_KINDS = {"ddp", "fsdp", "zero1", "zero2"}

EMIT = Consumer(
    "--emit",
    honours=MEDIA_OPTIONS
    | FIRST_RELEASE_OPTIONS - {"keep_grads", "channels_last", *PIPELINE_OPTIONS}
    | {"network", *LENGTH_OPTIONS},
    only_values={
        "optimizer": tuple(TRAINER_OPTIMIZERS),
        "precision": ("fp32", "tf32", "amp-fp16", "amp-bf16", "fp16", "bf16"),
        "quant": ("nf4", "nf4-double", "int8", "fp8"),
    },
    why_not="the script that it writes has no such setting (with --trainer it writes that trainer's config)",
    ignores=(
        Ignored(
            ("keep_grads", "channels_last"), "Trainer has no such setting, so the files of --emit differ from the plan"
        ),
    ),
)


def check_launchable(workload: Workload) -> None:
    kinds = parse_degrees(workload.parallel).keys() if workload.parallel else set()
    if workload.mode != "train":
        raise WorkloadError("--emit writes a training job. Drop it, or use --mode train.")
    if kinds - _LAUNCHABLE_KINDS or (kinds & {"zero1", "zero2"} and "ddp" in kinds):
        raise WorkloadError("--emit covers ddp, fsdp, zero1 and zero2. A pipeline runs with dryfit.pipeline_schedule.")
    if workload.quant in ("gptq", "awq"):
        raise WorkloadError(
            f"--emit cannot quantize with {workload.quant}, which needs calibration. "
            "Pass a checkpoint that is quantized so as MODEL, or use --quant nf4."
        )
    EMIT.check(workload)
    if "fsdp" in kinds and workload.quant in ("int8", "fp8"):
        raise WorkloadError(f"FSDP cannot shard {workload.quant} weights. Use --quant nf4, or --parallel ddp.")
