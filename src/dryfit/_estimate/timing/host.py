"""Estimates the host's time to launch an op, in units of one ordinary eager op. The unit is fitted or calibrated."""

from dryfit._estimate.timing import hand_set
from dryfit._estimate.timing.device import Device
from dryfit._estimate.timing.kernel_time import KernelTime
from dryfit._estimate.timing.scans import scan_host_units
from dryfit._ir.trace import ENTER, Kernel


def host_units(kernel: Kernel, time: KernelTime, device: Device) -> float:
    """Return the host's time for a kernel, as a multiple of its time for an ordinary eager op."""
    launch = kernel.arguments.get("launch")  # where a part of the step is launched otherwise than the rest
    if launch == "graph":
        return 0
    is_compiled = device.is_compiled and launch != "eager"
    if time.work.kind == "free":
        eager = hand_set.MODULE_COST if kernel is ENTER else 0 if kernel.trait == "marker" else hand_set.VIEW_COST
        return 0 if is_compiled else eager
    if time.work.kind == "scan":
        return scan_host_units(kernel)
    if "sweeps" in kernel.arguments:
        return float(
            kernel.arguments["sweeps"] * (hand_set.SWEEP_COST + hand_set.FOREACH_COST * kernel.arguments["tensors"])
        )
    if kernel.name in ("dryfit.dequantize", "dryfit.quantize") or kernel.arguments.get("method") == "expand":
        return hand_set.QUANTIZATION_COST
    units = hand_set.LIBRARY_COSTS.get(time.work.kind, 1.0) + hand_set.FURTHER_LAUNCH_COST * max(time.launches - 1, 0)
    return units * (hand_set.COMPILED_COST if is_compiled else 1)
