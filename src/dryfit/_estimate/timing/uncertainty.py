"""Computes the range around a predicted time, and the warnings that explain an unusually wide one."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from dryfit._estimate.timing import hand_set
from dryfit._estimate.timing.calibrated import is_probed
from dryfit._estimate.timing.collectives import link_kind_of
from dryfit._estimate.timing.device import Device
from dryfit._estimate.timing.kernel_time import MATRIX_FAMILIES, Constants
from dryfit._estimate.timing.schedule import KernelCost, StepTimeline
from dryfit._hardware.gpus import Gpu, builtin_gpus
from dryfit._ir.flops import matrix_flops
from dryfit._ir.kinds import kind_of
from dryfit._ir.program import Program
from dryfit._ir.trace import Kernel

_REASONS = {
    "host": "The step waits for the host, whose speed depends on its CPU",
    "pcie": "The cards talk over PCIe, where measured hosts differ more than tenfold",
    "network": "The step waits for the network, which differs from cluster to cluster",
    "nvlink": "",
    "offload": "The step waits for copies to the host or for its CPU, and hosts differ severalfold",
    "kernels": "Much of the time is in kinds of kernel that no measurement covers",
    "fast_memory": "Much of the time is in memory-bound kernels, which were never timed on memory this fast",
    "scans": "Much of the time is in scan kernels, whose times are judged from their source and not measured",
}


def regime_of(program: Program) -> str:
    """Return a label for the run's main matrix work, such as "matmul 16-bit training".

    A GPU counts as measured in some regimes and not in others.
    """
    flops: defaultdict[str, int] = defaultdict(int)
    for kernel, count in Counter(op.kernel for op in program.trace.ops).items():
        if (kind := kind_of(kernel)) in ("matmul", "convolution") and kernel.inputs:
            width = "fp32" if kernel.inputs[0].dtype == "float32" else "16-bit"
            flops[f"{kind} {width}"] += count * (matrix_flops(kernel) or 0)
    direction = "training" if program.trace.workload.mode == "train" else "inference"
    return f"{max(flops, key=flops.__getitem__, default='other')} {direction}"


def _is_large_and_misaligned(kernel: Kernel) -> bool:
    specs = kernel.inputs + kernel.outputs
    is_large = min(size for spec in specs for size in spec.shape) >= 512
    return is_large and specs[0].item_bytes == 2 and any(max(spec.strides) % 8 for spec in specs)


def _is_unmeasured(kernel: Kernel, kind: str) -> bool:
    """Return whether the measurements behind the fit have no kernel of this kind."""
    is_planar = kind != "convolution" or (len(kernel.inputs[1].shape) == 4 and not kernel.arguments.get("transposed"))
    is_special = "offs" in kernel.input_names or "weight_bits" in kernel.arguments
    is_double = any(spec.dtype == "float64" for spec in kernel.inputs)
    is_special |= kernel.name == "aten.mm" and _is_large_and_misaligned(kernel)
    return kind in ("rnn", "sort", "scatter", "unknown") or not is_planar or is_special or is_double


def _widths(
    program: Program, gpu: Gpu, costs: dict[Kernel, KernelCost], timeline: StepTimeline, constants: Constants
) -> Iterator[tuple[float, str]]:
    """Yield each source of uncertainty as a logarithmic width, with its warning or an empty string."""
    workload, ranges = program.trace.workload, constants["range"]
    uncertain_seconds: defaultdict[str, float] = defaultdict(float, host=timeline.host_wait_seconds)
    device = Device(gpu)
    has_fast_memory = device.bytes_per_second > hand_set.MEASURED_BYTES_PER_SM_CYCLE * device.sm_cycles_per_second
    for kernel, seconds in timeline.by_kernel.items():
        kind = costs[kernel].time.work.kind
        is_covered = is_probed(kernel, gpu) if gpu.calibration else not _is_unmeasured(kernel, kind)
        if kind == "scan" or not is_covered:
            uncertain_seconds["scans" if kind == "scan" else "kernels"] += seconds
        elif has_fast_memory and not gpu.calibration and kind not in MATRIX_FAMILIES:
            uncertain_seconds["fast_memory"] += seconds
    if timeline.offload_seconds:  # as with collectives, a copy that is hidden here would show on a slower host
        hidden_seconds = min(timeline.offload_seconds, timeline.seconds)
        uncertain_seconds["offload"] = max(
            timeline.offload_wait_seconds, hand_set.HIDDEN_SHARE_AT_RISK * hidden_seconds
        )
    on_links = sum(timeline.link_seconds.values())
    for kernel, seconds in timeline.link_seconds.items():
        # A collective that is hidden here would show on a slower link.
        at_risk = max(timeline.link_wait_seconds, hand_set.HIDDEN_SHARE_AT_RISK * min(on_links, timeline.seconds))
        uncertain_seconds[link_kind_of(kernel, gpu, workload.gpus_per_node)] += at_risk * seconds / on_links
    for name, seconds in uncertain_seconds.items():
        width, reason = hand_set.SHARE_WIDTHS[name], _REASONS[name]
        share = seconds / timeline.seconds
        yield width * share, reason if width * share > hand_set.WARNED_WIDTH else ""

    if gpu.calibration:
        yield hand_set.CALIBRATED_WIDTH, ""
        return
    if gpu.id in ranges["measured"].get(regime_of(program), ()) and gpu.uncorrected == builtin_gpus()[gpu.id]:
        yield hand_set.FITTED_WIDTH_MARGIN * ranges["measured_card"], ""
        return
    reason = f"No model like this one was measured on the {gpu.name}, so the range is wider"
    yield hand_set.FITTED_WIDTH_MARGIN * ranges["other_card"], reason
    if gpu.capability is None:
        yield hand_set.AMD_WIDTH, "AMD cards are traced with CUDA's kernels, and were measured only in fp32"
    elif gpu.checked_against is None:
        yield hand_set.UNCHECKED_CARD_WIDTH, f"The {gpu.name}'s peak rates are unverified"


def range_of(
    program: Program, gpu: Gpu, costs: dict[Kernel, KernelCost], timeline: StepTimeline, constants: Constants
) -> tuple[float, list[str]]:
    """Return the factor from the prediction to either end of its range, and the warnings that explain a large one."""
    widths = list(_widths(program, gpu, costs, timeline, constants))
    if program.trace.workload.compile and program.trace.workload.mode != "infer":
        widths.append((hand_set.COMPILED_TRAINING_WIDTH, "Times under torch.compile were fitted only in inference"))
    if program.trace.workload.trainer != "plain":
        widths.append((hand_set.TRAINER_WIDTH, ""))
    return math.exp(math.hypot(*(width for width, _ in widths))), [reason for _, reason in widths if reason]


def pipeline_range(undivided_factor: float, share_by_link: Mapping[str, float]) -> tuple[float, list[str]]:
    """Return a pipeline's range factor and warnings.

    It widens the undivided model's factor by the share of the stages' time that is spent on each kind of link.
    """
    widths = {link: hand_set.SHARE_WIDTHS[link] * share for link, share in share_by_link.items()}
    reasons = [_REASONS[link] for link, width in widths.items() if width > hand_set.WARNED_WIDTH and _REASONS[link]]
    return math.exp(math.hypot(math.log(undivided_factor), hand_set.PIPELINE_WIDTH, *widths.values())), reasons
