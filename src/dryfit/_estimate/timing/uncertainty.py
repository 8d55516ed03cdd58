"""How wide the range around a predicted time is, and why it is wider than usual."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from dryfit._estimate.timing.calibrated import is_probed
from dryfit._estimate.timing.collectives import link_kind_of
from dryfit._estimate.timing.kernel_time import Constants
from dryfit._estimate.timing.schedule import Cost, Schedule
from dryfit._hardware.gpus import Gpu, builtin_gpus
from dryfit._ir.flops import matrix_flops
from dryfit._ir.kinds import kind_of
from dryfit._ir.program import Program
from dryfit._ir.trace import Kernel

# Widths are natural logarithms: 0.4 is about half as much again. These are judgements, since there is nothing to fit
# them to; each applies to its share of the step's time.
_DOUBTS = {
    "host": (0.35, "The step waits for the host, whose speed depends on its CPU"),
    "pcie": (1.0, "The cards talk over PCIe, where measured hosts differ more than tenfold"),
    "network": (0.45, "The step waits for the network, which differs from cluster to cluster"),
    "nvlink": (0.25, ""),
    "kernels": (0.5, "Much of the time is in kinds of kernel that no measurement covers"),
}
_WARNED_WIDTH = 0.08
_COMPILED_TRAINING_WIDTH = 0.2
_UNCHECKED_CARD_WIDTH = 0.06
_CALIBRATED_WIDTH = 0.2
_AMD_WIDTH = 0.25
_PIPELINE_WIDTH = 0.1


def regime_of(program: Program) -> str:
    """What sort of run this is, by its main matrix work. A card counts as measured for some sorts and not others."""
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
    is_planar = kind != "convolution" or (len(kernel.inputs[1].shape) == 4 and not kernel.arguments.get("transposed"))
    is_special = "offs" in kernel.input_names or "weight_bits" in kernel.arguments
    is_double = any(spec.dtype == "float64" for spec in kernel.inputs)
    is_special |= kernel.name == "aten.mm" and _is_large_and_misaligned(kernel)
    return kind in ("rnn", "sort", "scatter", "unknown") or not is_planar or is_special or is_double


def _widths(
    program: Program, gpu: Gpu, costs: dict[Kernel, Cost], schedule: Schedule, constants: Constants
) -> Iterator[tuple[float, str]]:
    workload, ranges = program.trace.workload, constants["range"]
    doubtful: defaultdict[str, float] = defaultdict(float, host=schedule.host_wait_seconds)
    for kernel, seconds in schedule.by_kernel.items():
        kind = costs[kernel].time.work.kind
        doubtful["kernels"] += seconds * (
            not is_probed(kernel, gpu) if gpu.calibration else _is_unmeasured(kernel, kind)
        )
    on_links = sum(schedule.link_seconds.values())
    for kernel, seconds in schedule.link_seconds.items():
        # A collective that is hidden here would show on a slower link.
        at_risk = max(schedule.link_wait_seconds, 0.3 * min(on_links, schedule.seconds))
        doubtful[link_kind_of(kernel, gpu, workload.gpus_per_node)] += at_risk * seconds / on_links
    for name, seconds in doubtful.items():
        width, reason = _DOUBTS[name]
        share = seconds / schedule.seconds
        yield width * share, reason if width * share > _WARNED_WIDTH else ""

    if gpu.calibration:
        yield _CALIBRATED_WIDTH, ""
        return
    if gpu.id in ranges["measured"].get(regime_of(program), ()) and gpu == builtin_gpus()[gpu.id]:
        yield ranges["measured_card"], ""
        return
    yield ranges["other_card"], f"No model like this one was measured on the {gpu.name}, so the range is wider"
    if gpu.capability is None:
        yield _AMD_WIDTH, "AMD cards are traced with CUDA's kernels, and were measured only in fp32"
    elif gpu.checked_against is None:
        yield _UNCHECKED_CARD_WIDTH, f"The {gpu.name}'s peak rates are unverified"


def range_of(
    program: Program, gpu: Gpu, costs: dict[Kernel, Cost], schedule: Schedule, constants: Constants
) -> tuple[float, list[str]]:
    """The factor between the prediction and either end of its range, and warnings that explain a large one."""
    widths = list(_widths(program, gpu, costs, schedule, constants))
    if program.trace.workload.compile and program.trace.workload.mode != "infer":
        widths.append((_COMPILED_TRAINING_WIDTH, "torch.compile was measured only in inference"))
    return math.exp(math.hypot(*(width for width, _ in widths))), [reason for _, reason in widths if reason]


def pipeline_range(undivided_factor: float, share_by_link: Mapping[str, float]) -> tuple[float, list[str]]:
    """As `range_of`, given the undivided model's factor and the share of the stages' time on each kind of link."""
    widths = {link: _DOUBTS[link][0] * share for link, share in share_by_link.items()}
    reasons = [_DOUBTS[link][1] for link, width in widths.items() if width > _WARNED_WIDTH and _DOUBTS[link][1]]
    return math.exp(math.hypot(math.log(undivided_factor), _PIPELINE_WIDTH, *widths.values())), reasons
