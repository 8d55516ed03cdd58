"""Finds this machine's devices, and manages torch's global settings during a real run."""

import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from typing import Any

import torch

from dryfit._base.errors import WorkloadError
from dryfit._base.libraries import imported_versions
from dryfit._capture.isolation import seeded
from dryfit._results.machine import Machine

_OUT_OF_MEMORY_WORDS = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "size calculation overflowed",
    "STATUS_ALLOC_FAILED",  # cuBLAS and its kin, which allocate outside torch
    "DEVICE_ALLOCATION_FAILED",  # cuDNN
)


def find_device(name: str | None) -> torch.device:
    """Return the named device. The default is the first available of CUDA, MPS and the CPU."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0  # the count includes GPUs that cannot run
    counts = {"cuda": gpus, "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    present = [kind for kind, count in counts.items() if count]
    kind, _, index = str(name or present[0]).lower().partition(":")
    if kind not in present or (index and not (index.isdecimal() and int(index) < counts[kind])):
        raise WorkloadError(f"There is no device {name!r} here. Use --device {' or '.join(present)}.")
    return torch.device(kind, int(index or 0)) if kind == "cuda" else torch.device(kind)


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """Seed the random streams, leave inference mode and select the device. The caller's state is restored."""
    with seeded(), torch.inference_mode(False), ExitStack() as on_gpu:
        if device.type == "cuda":
            on_gpu.enter_context(torch.cuda.device(device))
            on_gpu.enter_context(torch.random.fork_rng([device], device_type="cuda"))
            torch.cuda.manual_seed(0)
        yield


@contextmanager
def matmul_precision(*, allows_tf32: bool) -> Iterator[None]:
    """Set whether fp32 matrix products may use tf32, and restore the settings afterwards.

    torch has one overall setting and one for each backend, and refuses to read the first if they disagree.
    """
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    by_backend = [backend.fp32_precision for backend in backends]
    try:
        overall = torch.get_float32_matmul_precision()
    except RuntimeError:
        overall = "highest"  # its default
    torch.set_float32_matmul_precision("high" if allows_tf32 else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in zip(backends, by_backend, strict=True):
            backend.fp32_precision = precision


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def allocator_count(name: str) -> int:
    """Return a counter of the current GPU's allocator, such as "num_ooms". It is 0 before CUDA has started."""
    count: int = torch.cuda.memory_stats_as_nested_dict().get(name, 0)
    return count


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the error or its cause is an allocation failure. Only CUDA has an exception type for it."""
    is_worded_so = isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY_WORDS)
    # torch skips each cuDNN plan whose scratch it cannot allocate, and then reports only that none is left.
    is_worded_so |= "unable to find an engine" in str(error) and allocator_count("num_ooms") > 0
    is_cause = error.__cause__ is not None and is_out_of_memory(error.__cause__)
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or is_worded_so or is_cause


def machine_of(device: torch.device) -> Machine:
    versions = imported_versions()
    name = str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine()).strip()
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
        versions["cuda"] = str(torch.version.cuda or torch.version.hip)
        with suppress(RuntimeError):  # another cuDNN is on the library path, which most models never call
            versions["cudnn"] = str(torch.backends.cudnn.version())
    return Machine(
        device=device.type,
        name=name,
        threads=torch.get_num_threads(),
        system=f"{platform.system()} {platform.machine()}",
        versions={"python": platform.python_version(), "dryfit": version("dryfit")} | versions,
    )
