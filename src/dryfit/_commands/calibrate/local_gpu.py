"""Describes this machine's device as a Gpu, from the built-in table or else from a few measurements."""

from collections.abc import Callable
from typing import Any

import psutil
import torch

from dryfit._base.errors import WorkloadError
from dryfit._hardware.gpus import GIB, Gpu, find_gpu
from dryfit._results.calibration import LOCAL
from dryfit._results.machine import Machine
from dryfit._runtime.sweep import Work

Stopwatch = Callable[[Work], float]

_SAME_MEMORY_SHARE = 0.1
_BLOCK_BYTES = 2**27
_BLOCK_IN_CACHES = 8  # a block that the L2 cache holds would show the cache's bandwidth


def local_gpu(device: torch.device, machine: Machine, seconds_of: Stopwatch) -> Gpu:
    if device.type == "cuda":
        fields = _cuda_fields(device, machine, seconds_of)
    else:
        memory_gib = psutil.virtual_memory().total / GIB
        fields = _fp32_rates(device, seconds_of) | {"memory_gib": memory_gib, "usable_gib": memory_gib}
        # The last three steer only the model of CUDA GPUs, and energy.
        fields |= {"sms": machine.threads, "boost_mhz": 1500, "l2_mib": 1, "watts": 100}
    return Gpu(**fields | {"id": LOCAL, "name": f"local {machine.name}", "device": device.type})


def _cuda_fields(device: torch.device, machine: Machine, seconds_of: Stopwatch) -> dict[str, Any]:
    """Return a CUDA device's specification. A known GPU keeps its table entry, on which the time model was fitted."""
    found = torch.cuda.get_device_properties(device)
    if listed := _listed(machine.name, found.total_memory):
        fields = listed.model_dump(exclude={"aliases", "purchase_usd"})
    else:
        half_tflops = _tflops(device, torch.float16, seconds_of)
        fields = _fp32_rates(device, seconds_of, _BLOCK_IN_CACHES * found.L2_cache_size) | {
            "memory_gib": found.total_memory / GIB,
            "sms": found.multi_processor_count,
            "boost_mhz": found.clock_rate / 1e3,
            "l2_mib": found.L2_cache_size / 2**20,
            "watts": 300,
            "fp16_tflops": half_tflops,
        }
        if torch.version.hip:  # AMD's numbers would pass for NVIDIA's compute capabilities
            fields["bf16_tflops"] = half_tflops
        else:
            fields["capability"] = 10 * found.major + found.minor
            if found.major >= 8:
                fields |= {"bf16_tflops": half_tflops, "tf32_tflops": half_tflops / 2}
    return fields | {"usable_gib": found.total_memory / GIB}


def _listed(name: str, total_bytes: int) -> Gpu | None:
    """Return the table's entry, unless it is for another card of the same name, as with the two RTX 3060s."""
    try:
        gpu = find_gpu(name)
    except WorkloadError:
        return None
    return gpu if abs(total_bytes / gpu.usable_bytes - 1) <= _SAME_MEMORY_SHARE else None


def _fp32_rates(device: torch.device, seconds_of: Stopwatch, least_block_bytes: int = 0) -> dict[str, Any]:
    block = torch.rand(max(_BLOCK_BYTES, least_block_bytes) // 4, device=device)
    return {
        "bandwidth_gbs": 2 * block.nbytes / seconds_of(lambda: block.mul_(1.0)) / 1e9,
        "fp32_tflops": _tflops(device, torch.float32, seconds_of),
    }


def _tflops(device: torch.device, dtype: torch.dtype, seconds_of: Stopwatch) -> float:
    side = 1024 if device.type == "cpu" else 4096
    square = torch.rand(side, side, dtype=dtype, device=device)
    return 2 * side**3 / seconds_of(lambda: square @ square) / 1e12
