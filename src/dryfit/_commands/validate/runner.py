"""Runs the checks in turn, each in new processes and within its share of the time.

This process imports the libraries once and never touches the device. A fork of it therefore starts at once, with an
empty allocator and no cuBLAS workspace.
"""

import gc
import importlib
import importlib.util
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from dryfit._commands.validate.isolation import Fault, run_apart
from dryfit._commands.validate.job import Finding, Job, Refusal, Site, merged_finding, rank_label
from dryfit._commands.validate.local_device import calibrate_briefly, describe_device, touch_device
from dryfit._commands.validate.suite import CHECKS, CheckSpec, predicts_time
from dryfit._report import units

_EXTRAS = {"peft": "lora", "torchvision": "vision"}
_MODEL_TYPES = ("llama", "mixtral", "resnet", "vit", "bert")
_PRELOADED = (
    *(f"transformers.models.{model_type}.modeling_{model_type}" for model_type in _MODEL_TYPES),
    *(
        "dryfit._commands.validate.one_check",
        "torch.distributed.tensor",
        "dryfit._capture.tracer",
        "dryfit._capture.sources.huggingface",
        "torch._dynamo",
        "torch.distributed.fsdp",
    ),
)
_LEAST_SECONDS = 2  # no check ends sooner
_LEAST_LIMIT_SECONDS = 45
_SHARES_OF_TIME = 3  # a check may take this many times its even share of what is left
_CALIBRATION_SHARE = 0.4


def run_suite(folder: Path) -> None:
    job = Job.load(folder)
    start_method = "fork" if sys.platform == "linux" else "spawn"  # macOS's libraries do not survive a fork
    apart = partial(run_apart, quiet=not job.debug)
    # Only torch is imported so far, so this fork can still start CUDA.
    fault = apart([partial(describe_device, folder)], _seconds_left(job), start_method)
    if (site := Site.find(folder)) is None:
        if fault and not fault.timed_out and Refusal.find(folder) is None:
            Refusal(message=f"The device could not be started. {fault.reason}; --debug shows where.").save(folder)
        return
    specs = [CHECKS[name] for name in job.names]
    is_timed = any(predicts_time(site.gpu, spec.sizes_on(site.gpu)[0]) for spec in specs)
    if site.machine.device != "cuda" and site.calibration is None and is_timed:
        _say("Calibrating")
        if apart([partial(calibrate_briefly, folder)], _CALIBRATION_SHARE * _seconds_left(job), start_method):
            site.warnings.append("The calibration did not finish, so no time is compared. Run `dryfit calibrate` first")
            site.save(folder)
    if start_method == "fork":
        _preload([library for spec in specs for library in spec.libraries])
        # A library that starts CUDA as it is imported makes CUDA unusable in every fork.
        if site.machine.device == "cuda" and apart([partial(touch_device, folder)], _limit(job, specs), "fork"):
            start_method = "spawn"
    run_checks(folder, job, site, specs, partial(apart, start_method=start_method))


def run_checks(
    folder: Path,
    job: Job,
    site: Site,
    specs: list[CheckSpec],
    apart: Callable[[list[Callable[[], object]], float], Fault | None],
) -> None:
    """Leave a finding for each check that there is time for."""
    from dryfit._commands.validate.one_check import run_check  # not before the device is described; see run_suite

    runnable = []
    for spec in specs:
        if reason := reason_to_skip(spec, site):
            Finding(status="skipped", reason=reason).save(folder, rank_label(spec.name, 0))
        else:
            runnable.append(spec)
    for number, spec in enumerate(runnable):
        if _seconds_left(job) < _LEAST_SECONDS:
            return
        began = time.monotonic()
        for rank in range(spec.ranks):
            Finding().save(folder, rank_label(spec.name, rank))
        ranks: list[Callable[[], object]] = [partial(run_check, folder, spec, rank) for rank in range(spec.ranks)]
        if fault := apart(ranks, _limit(job, runnable[number:])):
            _note_fault(folder, rank_label(spec.name, fault.rank), fault)
        finding = merged_finding(folder, spec.name, spec.ranks) or Finding()
        _say(f"{number + 1}/{len(runnable)} {spec.name}: {finding.status}, {units.duration(time.monotonic() - began)}")


def reason_to_skip(spec: CheckSpec, site: Site) -> str | None:
    import torch.distributed as dist

    is_cuda = site.machine.device == "cuda"
    for library in spec.libraries:
        if importlib.util.find_spec(library) is None:
            return f"It needs {library}: pip install 'dryfit[{_EXTRAS[library]}]'"
    if spec.fills_card and site.shares_host_memory:
        return "It needs a GPU with memory of its own to fill"
    if spec.ranks > len(site.devices):
        return f"It needs {spec.ranks} GPUs of one kind"
    if spec.ranks > 1 and not (dist.is_available() and dist.is_backend_available("nccl" if is_cuda else "gloo")):
        return f"This build of torch has no {'NCCL' if is_cuda else 'gloo'}"
    return None


def _note_fault(folder: Path, label: str, fault: Fault) -> None:
    finding = Finding.load(folder, label)
    if finding.status == "interrupted":  # otherwise the check has said why it ended
        finding.status, finding.reason = "timed out" if fault.timed_out else "failed", fault.reason
        finding.save(folder, label)


def _preload(libraries: list[str]) -> None:
    with warnings.catch_warnings(action="ignore"):
        for name in (*_PRELOADED, *libraries):
            with suppress(Exception):  # the check that needs it will report the error
                importlib.import_module(name)
    gc.freeze()  # or a collection in a fork would copy every page


def _seconds_left(job: Job) -> float:
    return job.deadline - time.monotonic()


def _limit(job: Job, remaining: list[CheckSpec]) -> float:
    left = _seconds_left(job)
    return min(left, max(_LEAST_LIMIT_SECONDS, _SHARES_OF_TIME * left / len(remaining)))


def _say(line: str) -> None:
    with suppress(OSError):
        print(line, file=sys.stderr, flush=True)
