"""The function behind `dryfit validate`."""

import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field

from dryfit._base.errors import DryfitError, WorkloadError, suggest
from dryfit._base.folders import scratch_folder
from dryfit._base.text_file import FilePath
from dryfit._commands.validate import view  # noqa: F401  (importing registers the layout)
from dryfit._commands.validate.job import Job, Refusal, Site, merged_finding
from dryfit._commands.validate.report import validation_of
from dryfit._commands.validate.result import Validation
from dryfit._commands.validate.suite import CHECKS
from dryfit._console.command import command
from dryfit._console.shared_options import DeviceName, Output
from dryfit._containment.process import run_to_end
from dryfit._hardware.gpus import find_gpu
from dryfit._hardware.hardware_file import known_gpus
from dryfit._report.output import check_destinations, write_output
from dryfit._workload.option import Option

_BUDGET_SECONDS = 280
_CLOSING_SECONDS = 1.0
# Each changes the allocator or the kernels from the defaults, which are what is predicted.
_TUNING_VARIABLES = (
    *("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING"),
    *("CUBLAS_WORKSPACE_CONFIG", "CUBLASLT_WORKSPACE_SIZE", "CUDA_LAUNCH_BLOCKING", "CUDA_MODULE_LOADING"),
    *("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"),
)
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE")


@command()
def validate(
    *,
    device: DeviceName = None,
    only: Annotated[
        str | Sequence[str] | None, Option(f"Run only these, with commas: {', '.join(CHECKS)}.", metavar="NAMES")
    ] = None,
    gpu: Annotated[
        str | None, Option("The card to predict for; local is your calibration.", default="found by the device's name")
    ] = None,
    hardware: Annotated[FilePath | None, Option("A file with GPUs of your own.", metavar="FILE")] = None,
    time_budget: Annotated[
        float, Field(ge=1, le=86_400), Option("The most time to spend in all.", metavar="SECONDS")
    ] = _BUDGET_SECONDS,
    output: Output = None,
    debug: bool = False,
) -> Validation:
    """Run a fixed suite for real on this machine's device, and set each prediction beside its measurement.

    Each check has processes of its own, so one that fails leaves the others' results. After Ctrl-C the result has the
    checks so far, and `interrupted` is True. The result names no user, host or path.
    """
    began = time.monotonic()
    check_destinations(output, inputs=[hardware])
    names, hardware_path = _names(only), None if hardware is None else os.fspath(hardware)
    known = known_gpus(hardware_path, [gpu])
    job = Job(
        names=names,
        device=None if device is None else str(device),
        gpu=gpu and find_gpu(gpu, known).id,
        hardware=hardware_path,
        deadline=began + time_budget - _CLOSING_SECONDS,
        debug=debug,
    )
    with scratch_folder() as folder:
        interrupted = _run(job, folder)
        site = _site_in(folder, interrupted)
        findings = {name: merged_finding(folder, name, CHECKS[name].ranks) for name in names}
    if ignored := [name for name in _TUNING_VARIABLES if name in os.environ and site.machine.device == "cuda"]:
        site.assumptions.append(f"The checks ran with torch's defaults, and so without your {', '.join(ignored)}")
    result = validation_of(site, findings, time.monotonic() - began, interrupted=interrupted)
    write_output(output, result)
    return result


def _names(only: str | Sequence[str] | None) -> list[str]:
    if only is None:
        return list(CHECKS)
    wanted = [str(name).strip().lower() for name in (only.split(",") if isinstance(only, str) else only)]
    for name in wanted or [""]:
        if name not in CHECKS:
            raise WorkloadError(f"There is no check {name!r}.{suggest(name, CHECKS)} --help lists them.")
    return [name for name in CHECKS if name in wanted]


def _run(job: Job, folder: Path) -> bool:
    """Run the suite, which leaves its findings in the folder. Return whether Ctrl-C ended it."""
    if sys.platform == "win32":
        raise DryfitError("validate needs Linux or macOS to keep its checks apart. Run it under WSL.")
    job.save(folder)
    dropped = (*_TUNING_VARIABLES, *_LAUNCHER_VARIABLES)
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    environment |= {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO", "TMPDIR": str(folder)}
    environment["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or a library that asks for CUDA would spoil it for the forks
    # -P keeps the working folder from shadowing the libraries that dryfit imports.
    runner = [sys.executable, "-P", "-m", "dryfit._commands.validate", str(folder)]
    try:
        ending = run_to_end(runner, environment, job.deadline + _CLOSING_SECONDS / 2 - time.monotonic(), 0)
    except KeyboardInterrupt:
        return True
    if ending.status and not ending.timed_out:
        _note_lost_runner(folder, ending.status)
    return False


def _note_lost_runner(folder: Path, status: int) -> None:
    ending = f"The process that runs the checks ended early, with status {status}"
    if site := Site.find(folder):
        site.warnings.append(ending)
        site.save(folder)
    else:
        Refusal(message=f"{ending}. See its output above.").save(folder)


def _site_in(folder: Path, interrupted: bool) -> Site:
    if site := Site.find(folder):
        return site
    if interrupted:
        raise KeyboardInterrupt
    if refusal := Refusal.find(folder):
        raise WorkloadError(refusal.message)
    raise WorkloadError("The time ran out before the device was ready. Raise --time-budget.")
