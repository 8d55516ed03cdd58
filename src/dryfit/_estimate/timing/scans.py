"""Describes the launches of scans. No scan was measured: the figures here are judgements from the kernels' source."""

import math
from typing import NamedTuple

from dryfit._estimate.timing.device import Device
from dryfit._estimate.timing.launch import Launch
from dryfit._estimate.timing.streaming import streaming_launch
from dryfit._ir.trace import Kernel, TensorSpec
from dryfit._ir.work import Work


class _Scan(NamedTuple):
    """What an op does besides its FLOPs. A loop's launches and host time are those of one round."""

    launches: int
    passes: float  # over its operands and its scratch
    host_units: float
    round_seconds: float = 0  # for each token or chunk, which must wait for the one before


_TRITON = 6  # the host's time for one launch from Triton's Python, in ordinary ops
_SCANS = {
    "causal_conv": _Scan(1, 1, 4),
    "causal_conv_backward": _Scan(3, 1.5, 8),
    "causal_conv_step": _Scan(1, 1, 3),
    "selective_scan": _Scan(1, 1, 4),
    "selective_scan_backward": _Scan(7, 1.5, 8),
    "selective_scan_step": _Scan(1, 1, 1.5 * _TRITON),
    "ssd_states": _Scan(3, 1.5, 3 * _TRITON, 1e-6),
    "ssd_output": _Scan(2, 1.5, 2 * _TRITON),
    "ssd_states_backward": _Scan(3, 1.5, 3 * _TRITON, 1e-6),
    "ssd_output_backward": _Scan(16, 4, 10 * _TRITON),
    "delta_rule": _Scan(7, 2, 7 * _TRITON, 2e-6),
    "delta_rule_backward": _Scan(8, 2.5, 8 * _TRITON, 4e-6),
    "delta_rule_step": _Scan(1, 1, 1.5 * _TRITON),
    "mlstm": _Scan(5, 2, 3 * _TRITON, 2e-6),
    "mlstm_backward": _Scan(16, 3, 8 * _TRITON, 4e-6),
    "wkv": _Scan(1, 1, 8, 3e-7),
    "wkv_backward": _Scan(1, 2, 8, 6e-7),
    "recurrence_loop": _Scan(6, 6, 7),
    "recurrence_loop_backward": _Scan(14, 2, 15),
    "block_attention_loop": _Scan(12, 4, 21),
    "block_attention_loop_backward": _Scan(26, 4, 36),
}
_MATRIX_RATE_SHARE = 0.3  # of the peak, with a chunk's small tiles
_SELECTIVE_FLOPS_PER_SM_CYCLE = 8  # each multiply-add needs an exponential and a step of a parallel scan
_SLICE_GRADIENT_PASSES = 11  # over a whole operand, in every round of a loop's backward


def _rounds(kernel: Kernel) -> int:
    """Return how many chunks the op goes through, or how many tokens if it has no chunks."""
    has_heads_first = kernel.name.startswith(("dryfit.mlstm", "dryfit.block_attention"))
    tokens = kernel.tensor("key" if "key" in kernel.input_names else "x").shape[2 if has_heads_first else 1]
    return max(math.ceil(tokens / int(kernel.arguments.get("chunk_size", 1))), 1)


def _scan_and_loops(kernel: Kernel) -> tuple[_Scan, int]:
    return _SCANS[kernel.name.removeprefix("dryfit.")], _rounds(kernel) if "_loop" in kernel.name else 1


def scan_launches(kernel: Kernel, work: Work, device: Device) -> list[Launch]:
    """Return equal launches that together take the longest of the op's memory, compute and serial times."""
    (scan, loops), operand = _scan_and_loops(kernel), kernel.inputs[0]
    nbytes = scan.passes * work.bytes_moved
    if kernel.name.endswith("_loop_backward"):
        nbytes += loops * _SLICE_GRADIENT_PASSES * operand.nbytes
    if "chunk_size" in kernel.arguments:
        rate = _MATRIX_RATE_SHARE * device.matrix_rate(operand.dtype, allows_tf32=True)[0]
    elif "selective" in kernel.name:
        rate = _SELECTIVE_FLOPS_PER_SM_CYCLE * device.sm_cycles_per_second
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
