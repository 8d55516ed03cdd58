"""Writes sky.yaml, the SkyPilot task that rents the plan's machines and runs the job there."""

import math
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from dryfit._commands.plan.emit.clouds import OWN_STORES
from dryfit._commands.plan.emit.job import EmittedJob
from dryfit._commands.plan.emit.rental import Rental
from dryfit._commands.plan.emit.sizes import disk_bytes
from dryfit._commands.plan.emit.sky_file import RANK_AND_ADDRESS, Needs, cluster_name_of, machine_resources, task_text
from dryfit._commands.plan.emit.weights import is_local

_IDLE_MINUTES = 5
_MOUNT = "/bucket"


def cluster_name(job: EmittedJob) -> str:
    return cluster_name_of(job.request.folder)


def needs_token(job: EmittedJob) -> bool:
    from_hub = any(source and not is_local(source) for source in _inputs(job).values())
    return from_hub or not job.has_own_program or (job.request.bucket or "").startswith("hf:")


def sky_command(job: EmittedJob, rental: Rental) -> str:
    launch = "sky jobs launch" if rental.is_spot else f"sky launch -c {cluster_name(job)}"
    return f"{launch} --secret HF_TOKEN sky.yaml" if needs_token(job) else f"{launch} sky.yaml"


def fetch_command(job: EmittedJob) -> str:
    is_plain = re.fullmatch(r"[\w./-]+", job.output, re.ASCII)
    folder = PurePosixPath("sky_workdir", job.output if is_plain else "YOUR_OUTPUT_DIR")
    return f"rsync -a --exclude 'checkpoint-*' {cluster_name(job)}:{folder} ."


def disk_gb(job: EmittedJob) -> int:
    data_bytes = job.request.data.disk_bytes if job.request.data else 0
    return 10 * math.ceil(disk_bytes(job.trace, job.workload, job.request.spec, data_bytes) / 1e10)


def sky_yaml(job: EmittedJob, rental: Rental, uploads: dict[str, str] | None = None) -> str:
    """Return the task. The user's text appears only as values in `file_mounts` and `envs`, and never in a command.

    `uploads` are the inputs of a trainer's own job, by their places on the machine.
    """
    mounts, envs = _mounts(job, rental) if uploads is None else (uploads, {})
    launch = "sh launch.sh --smoke" if job.is_smoke_run else "sh launch.sh"
    task = {
        "name": cluster_name(job),
        "resources": _resources(job, rental),
        "num_nodes": job.nodes,
        "workdir": ".",
        "file_mounts": mounts,
        "envs": envs,
        "secrets": {"HF_TOKEN": None} if needs_token(job) else None,
        "setup": "sh setup.sh",
        "run": f"{RANK_AND_ADDRESS} {launch}" if job.nodes > 1 else launch,
    }
    return task_text(task, _remarks(job, rental))


def _inputs(job: EmittedJob) -> dict[str, str | None]:
    request = job.request
    data = request.data.source if request.data else None
    return {"checkpoint": request.spec.checkpoint, "tokenizer": request.tokenizer, "data": data}


def _mounts(job: EmittedJob, rental: Rental) -> tuple[dict[str, Any], dict[str, str]]:
    """Return what is uploaded or mounted, and the variables that tell train.py where it is."""
    targets: dict[str, str] = {}  # by source, since the tokenizer is usually in the checkpoint's folder
    envs, data = {}, job.request.data
    for name, source in _inputs(job).items():
        if source and is_local(source):
            suffix = data.suffix if name == "data" and data and data.suffix and source.endswith(data.suffix) else ""
            envs[f"JOB_{name.upper()}"] = targets.setdefault(source, f"~/inputs/{name}{suffix}")
    mounts: dict[str, Any] = {target: source for source, target in targets.items()}
    if rental.bucket == "made":
        store = {"store": OWN_STORES[rental.cloud]} if rental.cloud in OWN_STORES else {}
        mounts[_MOUNT], envs["JOB_BUCKET"] = {"name": job.id, **store, "mode": "MOUNT"}, _MOUNT
    elif rental.bucket == "mounted":  # SkyPilot mounts only whole buckets
        scheme, _, name, *folders = str(job.request.bucket).split("/")
        mounts[_MOUNT], envs["JOB_BUCKET"] = (
            {"source": f"{scheme}//{name}", "mode": "MOUNT"},
            "/".join([_MOUNT, *folders]),
        )
    return mounts, envs


def _resources(job: EmittedJob, rental: Rental) -> dict[str, Any]:
    needs = Needs(str(job.workload.gpu), job.gpus_per_node, job.nodes, job.set_up.host_bytes or 0, disk_gb(job))
    resources = machine_resources(rental.cloud, job.offer, needs)
    if rental.is_spot:
        resources["use_spot"] = True
    if rental.ending:
        resources["autostop"] = {"idle_minutes": _IDLE_MINUTES, "down": rental.ending == "remove"}
    return resources


def _remarks(job: EmittedJob, rental: Rental) -> Iterator[str]:
    name = cluster_name(job)
    yield f"Launch it from this folder: {sky_command(job, rental)}"
    if needs_token(job):
        yield "HF_TOKEN is read from your shell. Where nothing is gated or private, it may be set to nothing."
    if rental.cloud is None:
        yield "This task names no cloud, so SkyPilot picks the machines, and their price is not the plan's."
    if job.is_smoke_run:
        yield "It is a smoke run, and keeps nothing even if you edit `run`. To train, plan again with --data."
    elif rental.bucket == "made":
        yield f"SkyPilot makes the bucket {job.id} for checkpoints and the model. `sky storage delete` removes it."
    elif rental.bucket:
        yield f"Checkpoints and the model go to the folder {job.id} of the bucket, which must exist."
    else:
        yield f"The only copy of the model is on the machine. Fetch it: {fetch_command(job)}"
    if rental.is_spot:
        yield "SkyPilot replaces a lost machine, and removes it at the end. Its controller also costs money."
    elif rental.ending == "remove":
        yield f"The machines are removed {_IDLE_MINUTES} minutes after the job ends or fails."
    elif rental.ending == "stop":
        yield (
            f"The machine stops {_IDLE_MINUTES} minutes after the job ends or fails. `sky start {name}` restarts it, "
            f"and its disk is billed until `sky down {name}`."
        )
    else:
        yield f"THE MACHINE IS BILLED UNTIL YOU RUN: sky down {name}"
