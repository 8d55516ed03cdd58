"""Writes the folder that starts a deployment, rents its machines, and measures it."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from dryfit._base.errors import WorkloadError
from dryfit._base.folders import check_new_folder
from dryfit._base.text_file import FilePath
from dryfit._commands.plan.emit.folder import in_folder, write_folder
from dryfit._commands.plan.result import Emitted
from dryfit._commands.serve.launch.benchmark import bench_requests
from dryfit._commands.serve.launch.commands import joins_machines
from dryfit._commands.serve.launch.scripts import bench_script, serve_script, setup_script, start_script, template
from dryfit._commands.serve.launch.site import Site
from dryfit._commands.serve.launch.sky_task import disk_gb, ending_command, sky_command, sky_yaml
from dryfit._commands.serve.launch.source import Source
from dryfit._commands.serve.result import Deployment, Serving
from dryfit._console.shared_options import OUTPUT
from dryfit._hardware.prices import Offer
from dryfit._report.output import Destination
from dryfit._serving.engines import TRTLLM_PYTORCH
from dryfit._serving.model.served_model import ServedModel
from dryfit._serving.replica import Replica
from dryfit._serving.scheduling.load import Load
from dryfit._workload.option import Option

Emit = Annotated[
    Destination, Option("Write the files that start and measure the first deployment.", metavar="DIR", group=OUTPUT)
]


def check_folder(folder: FilePath) -> Path:
    check_new_folder(folder, "--emit")
    return Path(folder)


def emit(
    folder: Path,
    serving: Serving,
    deployment: Deployment,
    source: Source,
    model: ServedModel,
    replica: Replica,
    load: Load,
    offer: Offer | None,
    predict: Callable[[Load], Serving],
) -> Emitted:
    """Write the files. `load` is one replica's share, and `predict` answers for one replica under any load."""
    site = Site(folder, deployment, source, model, replica, load, offer)
    _check(site)
    written = {
        "setup.sh": setup_script(site),
        "start.sh": start_script(site),
        "serve.sh": serve_script(site),
        "sky.yaml": sky_yaml(site),
        "bench.sh": bench_script(site),
        "prediction.json": predict(replace(load, requests=bench_requests(load))).to_json() + "\n",
        ".skyignore": "/.venv*\n/results\n",
    }
    if len(load.lengths) > 1:
        written["lengths.json"] = json.dumps({"shared_prefix": load.shared_prefix_tokens, "lengths": load.lengths})
        written["make_requests.py"] = template("make_requests.py")
    write_folder(folder, written)
    is_own = offer is None or (serving.is_pinned and site.clusters * site.nodes == 1 and not offer.is_spot)
    is_rented = site.cloud is not None and not is_own
    by_hand = "bash setup.sh gateway && bash serve.sh" if site.has_gateway else "bash start.sh"
    return Emitted(
        folder=str(folder),
        files=list(written),
        command=in_folder(folder, sky_command(site) if is_rented else f"bash setup.sh && {by_hand}"),
        warnings=[*_script_cautions(site), *(_rental_cautions(site) if is_rented else _own_cautions(site, is_own))],
    )


def _check(site: Site) -> None:
    engine = site.replica.engine
    if engine.name == "trtllm" and engine.version < TRTLLM_PYTORCH:
        raise WorkloadError(f"--emit builds no TensorRT engine, and {engine.title} needs one. Use a release from 1.0.")
    if site.nodes > 1 and not joins_machines(engine):
        raise WorkloadError(
            f"A replica spans {site.nodes} machines, and --emit cannot join them under {engine.title}. "
            "Use fewer GPUs, SGLang or a recent vLLM, or drop --emit."
        )


def _script_cautions(site: Site) -> Iterator[str]:
    if site.weights.wanted:
        yield f"Nothing starts until CHECKPOINT names the {site.weights.wanted}: a Hub id, or an absolute path"
    if site.has_gateway:
        yield "Set API_KEY first, which clients must send. It travels as plain HTTP until you add TLS"


def _rental_cautions(site: Site) -> Iterator[str]:
    yield f"The machines are BILLED UNTIL `{ending_command(site)}`"
    if site.needs_image:
        yield f"Set IMAGE first, to a Docker image with {site.replica.engine.title} for ROCm. PyPI has no such build"
    if site.is_service:
        yield "SkyServe's controller is another machine, which the price leaves out"
    elif site.clusters > 1:
        yield f"SkyServe can open no port at {site.cloud}. Launch {site.clusters} tasks, and balance between them"
    if site.offer and site.offer.is_spot and not site.is_service:
        yield "Nothing replaces the spot machine when it is lost"
    if site.offer and site.offer.disk_gb and site.offer.disk_gb < disk_gb(site):
        yield f"It may need {disk_gb(site)} GB of disk, and this machine has {site.offer.disk_gb:.0f}"


def _own_cautions(site: Site, is_own: bool) -> Iterator[str]:
    if site.needs_image:
        yield f"Install {site.replica.engine.title} for ROCm first. PyPI has no such build, so setup.sh only checks it"
    if site.offer and not is_own:
        yield f"SkyPilot cannot rent these machines at {site.offer.provider}. Rent them, and copy the folder there"
    if site.nodes > 1:
        yield f"Run the command on each of a replica's {site.nodes} machines, with NODE_RANK and MASTER_ADDR set"
    if site.clusters > 1:
        yield f"The deployment is {site.clusters} copies of what the command starts, behind a balancer of yours"
