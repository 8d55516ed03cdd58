"""Describes the launches of scans. No scan was measured."""

import math

from dryfit._estimate.timing import hand_set
from dryfit._estimate.timing.device import Device
from dryfit._estimate.timing.launch import Launch
from dryfit._estimate.timing.streaming import streaming_launch
from dryfit._ir.trace import Kernel, TensorSpec
from dryfit._ir.work import Work


def _rounds(kernel: Kernel) -> int:
    """Return how many chunks the op goes through, or how many tokens if it has no chunks."""
    has_heads_first = kernel.name.startswith(("dryfit.mlstm", "dryfit.block_attention"))
    tokens = kernel.tensor("key" if "key" in kernel.input_names else "x").shape[2 if has_heads_first else 1]
    return max(math.ceil(tokens / int(kernel.arguments.get("chunk_size", 1))), 1)


def _scan_and_loops(kernel: Kernel) -> tuple[hand_set.Scan, int]:
    return hand_set.SCANS[kernel.name.removeprefix("dryfit.")], _rounds(kernel) if "_loop" in kernel.name else 1


def scan_launches(kernel: Kernel, work: Work, device: Device) -> list[Launch]:
    """Return equal launches that together take the longest of the op's memory, compute and serial times."""
    (scan, loops), operand = _scan_and_loops(kernel), kernel.inputs[0]
    nbytes = scan.passes * work.bytes_moved
    if kernel.name.endswith("_loop_backward"):
        nbytes += loops * hand_set.SLICE_GRADIENT_PASSES * operand.nbytes
    if "chunk_size" in kernel.arguments:
        rate = hand_set.SCAN_MATRIX_RATE_SHARE * device.matrix_rate(operand.dtype, allows_tf32=True)[0]
    elif "selective" in kernel.name:
        rate = hand_set.SELECTIVE_FLOPS_PER_SM_CYCLE * device.sm_cycles_per_second
    else:
        rate = device.gpu.fp32_tflops * 1e12
    seconds = max(work.flops / rate, scan.round_seconds and scan.round_seconds * _rounds(kernel))
    copies = scan.launches * loops
    share = TensorSpec.dense((math.ceil(operand.numel / copies),), operand.dtype)
    launch = streaming_launch("vectorized", share, nbytes / copies, device)
    return [launch._replace(memory_seconds=max(launch.memory_seconds, seconds / copies), copies=copies)]


def scan_host_units(kernel: Kernel) -> float:
    scan, loops = _scan_and_loops(kernel)
    return scan.host_units * loops
