"""Writes sky.yaml, the SkyPilot task that rents a deployment's machines and serves from them."""

import math
from collections.abc import Iterator
from typing import Any

from dryfit._commands.plan.emit.clouds import CANNOT_REMOVE_ITSELF
from dryfit._commands.plan.emit.sky_file import RANK_AND_ADDRESS, Needs, cluster_name_of, machine_resources, task_text
from dryfit._commands.serve.launch.site import ENGINE_PORT, GATEWAY_PORT, Site
from dryfit._ir.trace import ITEM_BYTES

_UPLOADED = "inputs/checkpoint"  # in the machine's home
_USERS_IMAGE = '--image-id "docker:${IMAGE:?}"'  # the shell stops here, before anything is rented
_IDLE_MINUTES = 30  # in which to read why the server failed
_SYSTEM_BYTES = 100 * 10**9  # an allowance for the machine's image, the engine, the benchmark, and compiled kernels
_HOST_BYTES_PER_REPLICA = 12 * 2**30  # an allowance: weights stream to the GPU, and are not held
_START_SECONDS = 1800  # an allowance for installing, compiling and capturing graphs
_DOWNLOAD_BYTES_PER_SECOND = 50e6


def sky_command(site: Site) -> str:
    launch = "sky serve up -n" if site.is_service else "sky launch -c"
    flags = [*_variable_flags(site, _secrets(site)), *[_USERS_IMAGE] * site.needs_image]
    return " ".join([launch, cluster_name_of(site.folder), *flags, "sky.yaml"])


def ending_command(site: Site) -> str:
    return f"sky {'serve down' if site.is_service else 'down'} {cluster_name_of(site.folder)}"


def disk_gb(site: Site) -> int:
    return 10 * math.ceil((_SYSTEM_BYTES + _download_bytes(site)) / 1e10)


def sky_yaml(site: Site) -> str:
    """Return the task. The user's text appears only as a value in `file_mounts`, and never in a command."""
    script = "bash serve.sh" if site.has_gateway else "bash start.sh"
    task = {
        "name": cluster_name_of(site.folder),
        "service": _service(site) if site.is_service else None,
        "resources": _resources(site),
        "num_nodes": site.nodes,
        "workdir": ".",
        "file_mounts": {f"~/{_UPLOADED}": site.weights.place} if site.weights.is_local else None,
        "envs": {"CHECKPOINT": None} if site.weights.wanted else None,
        "secrets": dict.fromkeys(_secrets(site)),
        "setup": "bash setup.sh && bash setup.sh gateway" if site.has_gateway else "bash setup.sh",
        "run": _with_checkpoint(site, f"{RANK_AND_ADDRESS} {script}" if site.nodes > 1 else script),
    }
    return task_text(task, _remarks(site))


def _download_bytes(site: Site) -> float:
    """Return the checkpoint's size, which is more than is loaded where the engine narrows it."""
    loaded_bytes = 1 if site.weights.is_quantized_on_loading else ITEM_BYTES[site.replica.dtype]
    return site.deployment.weight_bytes * site.replica.gpus * max(ITEM_BYTES[site.model.dtype] / loaded_bytes, 1)


def _secrets(site: Site) -> list[str]:
    return [*["HF_TOKEN"] * (not site.weights.is_local), *["API_KEY"] * site.has_gateway]


def _variable_flags(site: Site, secrets: list[str]) -> list[str]:
    return [*["--env CHECKPOINT"] * bool(site.weights.wanted), *(f"--secret {name}" for name in secrets)]


def _with_checkpoint(site: Site, command: str) -> str:
    return f"CHECKPOINT=$HOME/{_UPLOADED} {command}" if site.weights.is_local else command


def _service(site: Site) -> dict[str, Any]:
    """SkyServe gives a service up if its first machine is not ready in time, so the wait allows for a slow download."""
    wait_seconds = _START_SECONDS + math.ceil(_download_bytes(site) / _DOWNLOAD_BYTES_PER_SECOND)
    return {
        "readiness_probe": {"path": "/health", "initial_delay_seconds": wait_seconds},
        "replicas": site.clusters,
        "load_balancing_policy": "least_load",
    }


def _resources(site: Site) -> dict[str, Any]:
    host_bytes = _HOST_BYTES_PER_REPLICA * site.replicas_per_machine
    needs = Needs(site.replica.gpu.id, site.gpus_per_node, site.nodes, host_bytes, disk_gb(site))
    resources = machine_resources(site.cloud, site.offer, needs)
    if site.cloud and site.offer and site.offer.is_spot:
        resources["use_spot"] = True
    if site.is_service:
        resources["ports"] = GATEWAY_PORT
    elif site.cloud not in CANNOT_REMOVE_ITSELF:
        resources["autostop"] = {"idle_minutes": _IDLE_MINUTES, "down": True}
    return resources


def _remarks(site: Site) -> Iterator[str]:
    name = cluster_name_of(site.folder)
    yield f"Launch it from this folder: {sky_command(site)}"
    if "HF_TOKEN" in _secrets(site):
        yield "HF_TOKEN is read from your shell. Where nothing is gated or private, it may be set to nothing."
    if site.weights.wanted:
        yield "CHECKPOINT is read from your shell: a Hub id, or a path that you add to `file_mounts`."
    if site.needs_image:
        yield f"IMAGE is a Docker image with {site.replica.engine.title} for ROCm, and with no entrypoint of its own."
    if site.has_gateway:
        yield "API_KEY is read from your shell, and clients send it. Make one with: openssl rand -hex 24"
    if site.cloud is None:
        yield "This task names no cloud, so SkyPilot picks the machines, and their price is not the predicted one."
    if site.is_service:
        yield f"Its address: sky serve status --endpoint {name}"
        yield "That is plain HTTP until you add `tls` to `service`, and the hop to each machine stays so."
        yield "To measure a replica, launch this task alone with `sky launch`, and run bench.sh there."
    else:
        port = GATEWAY_PORT if site.has_gateway else ENGINE_PORT
        yield f"No port is opened. Reach it at localhost:{port} through: ssh -N -L {port}:localhost:{port} {name}"
        flags = _variable_flags(site, [secret for secret in _secrets(site) if secret == "HF_TOKEN"])
        yield f"Measure it: sky exec {' '.join([name, *flags])} '{_with_checkpoint(site, 'bash bench.sh')}'"
        yield f"Fetch what was measured: rsync -a {name}:sky_workdir/results ."
    if "autostop" in _resources(site):
        yield f"If the server fails, the machine is removed {_IDLE_MINUTES} minutes later."
    yield f"IT IS BILLED UNTIL YOU RUN: {ending_command(site)}"
