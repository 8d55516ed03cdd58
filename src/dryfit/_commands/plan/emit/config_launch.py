"""Writes launch.sh and requirements.txt for a trainer's own config. They hold numbers and plain file names only."""

from collections.abc import Mapping

from dryfit._commands.plan.emit.job import EmittedJob
from dryfit._commands.plan.emit.scripts import ONE_GPU, accelerate_arguments, torchrun_arguments
from dryfit._trainer_configs.config_file import Kind

# The releases whose code the predictions follow.
TRAINER_PACKAGES = {
    "transformers": "transformers==5.27.1",
    "trl": "trl==1.20.0",
    "axolotl": "axolotl==0.21.0",
    "llamafactory": "llamafactory==0.9.5",
    "torchtitan": "torchtitan==0.2.2",
}
_EXPANDABLE = "export PYTORCH_ALLOC_CONF=expandable_segments:True"


def config_requirements(job: EmittedJob) -> str:
    """Only the trainer is pinned, since it bounds the versions of the rest."""
    workload = job.workload
    is_needed = {
        TRAINER_PACKAGES[workload.trainer]: True,
        "accelerate\ndatasets\nevaluate": workload.trainer == "transformers",
        "peft": workload.lora,
        "bitsandbytes": workload.uses_bitsandbytes or "8bit" in workload.optimizer,
        "deepspeed": str(job.mesh.sharding).startswith("zero"),
        "liger-kernel": workload.fused_kernels or workload.loss_kernel in ("fused-linear", "in-place"),
        "torchao": workload.fp8 or (workload.optimizer == "adamw-8bit" and job.mesh.sharding == "fsdp"),
    }
    return "".join(f"{name}\n" for name, needed in is_needed.items() if needed)


def config_launch_script(job: EmittedJob, places: Mapping[Kind, str]) -> str:
    lines = [
        "#!/bin/sh",
        "# Starts the trainer on the config in this folder. Further arguments go to the trainer.",
        *(["# Run it on each node, with NODE_RANK and MASTER_ADDR set."] if job.nodes > 1 else []),
        "set -eu",
        'cd "$(dirname "$0")"',
        'PATH="$PWD/.venv/bin:$PATH"',
        *([ONE_GPU] if job.workload.gpus == 1 else []),
    ]
    return "\n".join([*lines, _command(job, places), ""])


def _command(job: EmittedJob, places: Mapping[Kind, str]) -> str:
    """One GPU runs with no launcher unless it shards, since Trainer would add DDP and its buckets."""
    workload, main = job.workload, places["main"]
    launcher, arguments = "python", ""
    if "accelerate" in places:
        launcher, arguments = "accelerate", accelerate_arguments(job, places["accelerate"])
    elif workload.gpus > 1 or job.mesh.sharding or workload.trainer == "torchtitan" or "deepspeed" in places:
        launcher, arguments = "torchrun", torchrun_arguments(job)
    start = {"python": "python3", "accelerate": f"accelerate launch {arguments}"}.get(launcher, f"torchrun {arguments}")
    match workload.trainer:
        case "axolotl":
            return f'exec axolotl train {main} --launcher {launcher} "$@"' + (f" -- {arguments}" if arguments else "")
        case "trl":
            return f'exec {start} -m trl.scripts.{workload.objective} --config {main} "$@"'
        case "llamafactory" if launcher == "python":
            return f'exec llamafactory-cli train {main} "$@"'
        case "llamafactory":  # as llamafactory-cli does for several GPUs
            return f'{_EXPANDABLE}\nexec {start} -m llamafactory.launcher {main} "$@"'
        case "torchtitan":  # as its run_train.sh does
            return f'{_EXPANDABLE}\nexec {start} -m torchtitan.train --job.config_file {main} "$@"'
    return f'exec {start} "${{TRAIN_SCRIPT:?names your script, such as run_clm.py}}" {main} "$@"'
