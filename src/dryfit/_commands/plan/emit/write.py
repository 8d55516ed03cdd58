"""Writes the job's folder."""

import json
import secrets
from importlib.resources import files
from typing import Any

import yaml

from dryfit._base.errors import WorkloadError
from dryfit._commands.plan.emit.cautions import cautions
from dryfit._commands.plan.emit.config_job import emit_config
from dryfit._commands.plan.emit.deepspeed import as_the_script_loads, deepspeed_config
from dryfit._commands.plan.emit.folder import in_folder, write_folder
from dryfit._commands.plan.emit.job import EmittedJob
from dryfit._commands.plan.emit.launchable import check_launchable
from dryfit._commands.plan.emit.rental import rental_of
from dryfit._commands.plan.emit.request import EmitRequest
from dryfit._commands.plan.emit.scripts import launch_script, requirements, setup_script
from dryfit._commands.plan.emit.sky_task import sky_command, sky_yaml
from dryfit._commands.plan.emit.trainer import accelerate_config, job_description, trainer_arguments
from dryfit._commands.plan.result import Emitted, Plan
from dryfit._hardware.prices import Offer
from dryfit._ir.trace import Trace
from dryfit._workload.workload import Workload

_PROGRAM = ("train.py", "packing.py", "checkpoints.py", "chunked_loss.py", "measuring.py")


def emit_job(request: EmitRequest, plan: Plan, workload: Workload, trace: Trace, offer: Offer | None) -> Emitted:
    """Write the files that run `plan.plans[0]`, whose whole workload is `workload`.

    `trace` is the search's reference trace. `offer` is None for the user's own machine.
    """
    job = EmittedJob(f"dryfit-{secrets.token_hex(6)}", request, plan, workload, trace, offer)
    _check(job)
    if request.session is not None:
        return emit_config(job, request.session)
    rental, deepspeed = rental_of(job), deepspeed_config(workload) if job.uses_deepspeed else None
    written = {
        "sky.yaml": sky_yaml(job, rental),
        "setup.sh": setup_script(job),
        "launch.sh": launch_script(job),
        "requirements.txt": requirements(job, rental),
        "job.json": _json(job_description(job)),
        "trainer_args.json": _json(trainer_arguments(job, deepspeed)),
        "accelerate.yaml": yaml.safe_dump(accelerate_config(job), sort_keys=False),
        **({"deepspeed.json": _json(deepspeed)} if deepspeed else {}),
        **{name: (files(__package__) / "templates" / name).read_text(encoding="utf-8") for name in _PROGRAM},
        ".skyignore": "/.venv\n/output\n__pycache__\n",
    }
    write_folder(request.folder, written)
    launch = sky_command(job, rental) if rental.cloud and not job.is_on_own_machine else "sh setup.sh && sh launch.sh"
    return Emitted(
        folder=str(request.folder),
        files=list(written),
        command=in_folder(request.folder, launch),
        warnings=cautions(job, rental),
    )


def _check(job: EmittedJob) -> None:
    """Refuse what shows only once the search has chosen."""
    if job.has_own_program:
        check_launchable(as_the_script_loads(job.workload))
    if job.workload.gpus % job.nodes:
        raise WorkloadError(f"{job.workload.gpus} GPUs do not divide evenly among {job.nodes} machines. Change --gpus.")
    if job.steps is None and job.request.data and job.request.data.suffix is None:
        raise WorkloadError("A data set on the Hub is streamed, so the job needs a size. Add --tokens or --samples.")


def _json(content: dict[str, Any]) -> str:
    return json.dumps(content, indent=2) + "\n"
