"""Describes the device under test, and finds the card that dryfit would predict for it."""

import re
import time
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil
import torch

from dryfit._base.errors import DryfitError, WorkloadError, summarize
from dryfit._base.libraries import LIBRARIES
from dryfit._commands.calibrate.local_gpu import Stopwatch, local_gpu
from dryfit._commands.validate.job import Job, Refusal, Site
from dryfit._hardware.gpus import GIB, Gpu, find_gpu
from dryfit._hardware.hardware_file import known_gpus
from dryfit._report import units
from dryfit._results.calibration import LOCAL
from dryfit._results.machine import Machine
from dryfit._runtime import devices
from dryfit._runtime.gpu_stopwatch import GpuStopwatch
from dryfit._runtime.sweep import Clock, Work, timed

_SAME_MEMORY_SHARE = 0.1  # one name can stand for cards of two sizes, as "GeForce RTX 3060" does
_MAX_IDLE_BYTES = 1.5 * GIB  # far more than a new context takes
_DRIVER_VERSION = Path("/sys/module/nvidia/version")


def describe_device(folder: Path) -> None:
    """Save the site, or the reason why there is none."""
    try:
        site_of(Job.load(folder)).save(folder)
    except DryfitError as error:
        Refusal(message=str(error)).save(folder)
    except Exception as error:
        advice = "Check that no other program holds it, or use --device cpu"
        Refusal(message=f"The device could not be started ({summarize(error)}). {advice}.").save(folder)
        raise


def touch_device(folder: Path) -> None:
    torch.ones(1, device=Site.load(folder).devices[0]).item()


def clock_for(device: torch.device) -> Clock:
    """Return the wall clock, or for one CPU thread its own time, which is the same but for other programs' turns."""
    return time.thread_time if device.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter


def site_of(job: Job) -> Site:
    device = devices.find_device(job.device)
    with devices.running_on(device), devices.matmul_precision(allows_tf32=False):
        machine = _with_all_versions(devices.machine_of(device))
        site = _cuda_site(device, machine) if device.type == "cuda" else _host_site(device, machine)
        gpu = _card(job, device, site)
    site.card, site.calibration = gpu.model_dump(mode="json", exclude_defaults=True), gpu.calibration
    site.assumptions += gpu.model_copy(update={"name": "card"}).correction_notes  # its name may be the user's own
    if gpu.calibration:
        site.assumptions.append(f"Times are predicted from your calibration of {gpu.calibration.date[:10]}")
    return site


def _with_all_versions(machine: Machine) -> Machine:
    """Add the libraries that only the checks import, and the driver."""
    versions = dict(machine.versions)
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):
            versions.setdefault(name, version(name))
    with suppress(OSError):
        if machine.device == "cuda" and (driver := re.match(r"[\d.]+", _DRIVER_VERSION.read_text())):
            versions["driver"] = driver[0]
    return machine.model_copy(update={"versions": versions})


def _host_site(device: torch.device, machine: Machine) -> Site:
    ranks = 2 if device.type == "cpu" else 1  # two processes share a CPU, and torch.distributed does not run on MPS
    free_bytes = [psutil.virtual_memory().available] * ranks
    return Site(machine=machine, devices=[device.type] * ranks, free_bytes=free_bytes, shares_host_memory=True, card={})


def _cuda_site(device: torch.device, machine: Machine) -> Site:
    free, total = torch.cuda.mem_get_info(device)
    is_integrated = bool(getattr(torch.cuda.get_device_properties(device), "is_integrated", False))
    site = Site(machine=machine, devices=[str(device)], free_bytes=[free], shares_host_memory=is_integrated, card={})
    if total - free > _MAX_IDLE_BYTES:
        site.is_in_use = True
        site.warnings.append(
            f"{units.size(total - free)} of the card was in use already. Other programs can slow the checks, and "
            "the memory left to the allocator is not compared"
        )
    if partner := _idle_partner(device, machine.name):
        site.devices.append(str(partner[0]))
        site.free_bytes.append(partner[1])
    return site


def _idle_partner(device: torch.device, name: str) -> tuple[torch.device, int] | None:
    """Return the next card of the same kind that nobody is using, with its free bytes."""
    count = torch.cuda.device_count()
    for step in range(1, count):
        other = torch.device("cuda", (device.index + step) % count)
        with suppress(RuntimeError):  # a card in exclusive mode refuses a second process
            if torch.cuda.get_device_name(other) == name:
                free, total = torch.cuda.mem_get_info(other)
                if total - free <= _MAX_IDLE_BYTES:
                    return other, free
    return None


def _card(job: Job, device: torch.device, site: Site) -> Gpu:
    """Return the card that was named, or else the device's entry in the table, or else a measured description."""
    machine = site.machine
    if job.gpu:
        named = find_gpu(job.gpu, known_gpus(job.hardware, [job.gpu]))
        if named.device != device.type:
            raise WorkloadError(f"--gpu {job.gpu} is not of the kind of this device, {device}. Drop --gpu.")
        return named
    if device.type != "cuda":
        with suppress(DryfitError):  # there is no calibration, or it is damaged
            own = find_gpu(LOCAL, known_gpus(job.hardware, [LOCAL]))
            if own.calibration and _is_same(own.calibration.machine, machine):
                return own
        stopwatch = partial(timed, clock=clock_for(device), synchronize=partial(devices.synchronize, device))
        return local_gpu(device, machine, partial(_best_seconds, stopwatch))
    total_bytes = torch.cuda.get_device_properties(device).total_memory
    with suppress(WorkloadError):
        listed = find_gpu(machine.name, known_gpus(job.hardware))
        if abs(total_bytes / listed.usable_bytes - 1) <= _SAME_MEMORY_SHARE:
            return listed
    site.assumptions.append(
        "dryfit's table has no card of this name and size, so it is described from what the device reports and a few "
        "timed products. If it is there under another name, pass --gpu"
    )
    return local_gpu(device, machine, partial(_best_seconds, GpuStopwatch()))


def _is_same(first: Machine, second: Machine) -> bool:
    return (first.device, first.name, first.threads) == (second.device, second.name, second.threads)


def _best_seconds(stopwatch: Stopwatch, work: Work) -> float:
    return min(stopwatch(work) for _ in range(5))


def calibrate_briefly(folder: Path) -> None:
    """Give the site a calibration of one round, which is not kept."""
    from dryfit._commands.calibrate.calibrator import Calibrator

    site = Site.load(folder)
    device = torch.device(site.devices[0])
    site.calibration = Calibrator(device, clock_for(device)).run(1, lambda *_: None)
    site.card = site.calibration.card
    site.assumptions.append(
        "Times are predicted from one round of calibration, made just before. After `dryfit calibrate`, its result is "
        "used instead"
    )
    site.save(folder)
