"""Estimates the host's time to launch an op, in units of one ordinary eager op. The unit is fitted or calibrated."""

from dryfit._estimate.timing.device import Device
from dryfit._estimate.timing.kernel_time import KernelTime
from dryfit._estimate.timing.scans import scan_host_units
from dryfit._ir.trace import ENTER, Kernel

_VIEW_COST = 0.25
_MODULE_COST = 0.6
_LIBRARY_COSTS = {"matmul": 1.6, "convolution": 3.0, "attention": 3.0, "communication": 4.0, "norm": 1.5}
_FURTHER_LAUNCH_COST = 0.35  # from inside one op, with no Python in between
AUTOGRAD_COST = 1.3  # as a factor, for an op that is recorded or run by the engine
_QUANTIZATION_COST = 6.0  # bitsandbytes prepares each product in Python
_FOREACH_COST = 0.15  # for each tensor in each sweep
_COMPILED_COST = 0.7  # as a factor


def host_units(kernel: Kernel, time: KernelTime, device: Device) -> float:
    """Return the host's time for a kernel, as a multiple of its time for an ordinary eager op."""
    launch = kernel.arguments.get("launch")  # where a part of the step is launched otherwise than the rest
    if launch == "graph":
        return 0
    is_compiled = device.is_compiled and launch != "eager"
    if time.work.kind == "free":
        eager = _MODULE_COST if kernel is ENTER else 0 if kernel.trait == "marker" else _VIEW_COST
        return 0 if is_compiled else eager
    if time.work.kind == "scan":
        return scan_host_units(kernel)
    if "sweeps" in kernel.arguments:
        return float(kernel.arguments["sweeps"] * (2 + _FOREACH_COST * kernel.arguments["tensors"]))
    if kernel.name in ("dryfit.dequantize", "dryfit.quantize") or kernel.arguments.get("method") == "expand":
        return _QUANTIZATION_COST
    units = _LIBRARY_COSTS.get(time.work.kind, 1.0) + _FURTHER_LAUNCH_COST * max(time.launches - 1, 0)
    return units * (_COMPILED_COST if is_compiled else 1)
