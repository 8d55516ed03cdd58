"""Simulates one step on several clocks: the host that launches, the compute stream, and each link."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from dryfit._estimate.timing import calibrated, hand_set
from dryfit._estimate.timing.collectives import Nodes, collective_seconds
from dryfit._estimate.timing.device import Device
from dryfit._estimate.timing.host import host_units
from dryfit._estimate.timing.kernel_time import Constants, KernelTime, time_kernels
from dryfit._estimate.timing.offload import offload_seconds
from dryfit._estimate.timing.products import has_grouped_kernel, multiplied_dtype
from dryfit._hardware.gpus import Gpu
from dryfit._ir.collectives import group_of
from dryfit._ir.kinds import waits_for_gpu
from dryfit._ir.offload import CPU_WORK
from dryfit._ir.program import Program
from dryfit._ir.trace import Kernel, Op
from dryfit._results.corrections import TimeFactors, time_part
from dryfit._workload.mesh import mesh_of
from dryfit._workload.workload import Workload


class KernelCost(NamedTuple):
    """What one kernel takes on the GPU, on the host and on a link, and whether the host waits for it."""

    time: KernelTime
    host_seconds: float
    blocks_host: bool
    collective_seconds: float
    offload_seconds: float = 0.0  # of a copy to or from the host, or of work on the CPU


class Span(NamedTuple):
    """The interval in which an op runs on the lane of its stream, in seconds from the step's start."""

    op: Op
    lane: str
    start: float
    seconds: float


def times_on(kernels: Iterable[Kernel], device: Device, constants: Constants) -> dict[Kernel, KernelTime]:
    """Return each kernel's time, from the device's calibration if it has one and otherwise from the fitted model."""
    if device.gpu.calibration:
        times = calibrated.kernel_times(kernels, device)
    else:
        times = time_kernels(kernels, device, constants)
    return _corrected(times, device.gpu.correction.time_factors) if device.gpu.correction else times


def _corrected(times: dict[Kernel, KernelTime], factors: TimeFactors) -> dict[Kernel, KernelTime]:
    """Scale each kernel's time as the user's own runs on this card suggest."""
    for kernel, time in times.items():
        dtype = multiplied_dtype(kernel, kernel.inputs[0].dtype) if kernel.inputs else "float32"
        if part := time_part(time.work.kind, dtype):
            times[kernel] = time._replace(seconds=time.seconds * getattr(factors, part))
    return times


def host_unit_seconds(workload: Workload, gpu: Gpu, constants: Constants) -> float:
    """Return the host's time for one ordinary eager op, which is the unit of `host_units`."""
    seconds: float = gpu.calibration.host_op_seconds if gpu.calibration else constants["host"]["op_seconds"]
    seconds *= gpu.correction.time_factors.host if gpu.correction else 1
    return seconds * (hand_set.AUTOGRAD_COST if workload.mode == "train" else 1)


def costs_of(program: Program, gpu: Gpu, constants: Constants) -> dict[Kernel, KernelCost]:
    """Return the cost of each kernel in a program's steady step."""
    lists = {id(part.ops): part.ops for part in program.later_step}.values()
    kernels = dict.fromkeys(op.kernel for ops in lists for op in ops)
    return costs_of_kernels(kernels, program.trace.workload, gpu, constants)


def costs_of_kernels(
    kernels: Iterable[Kernel], workload: Workload, gpu: Gpu, constants: Constants
) -> dict[Kernel, KernelCost]:
    """Return what each kernel takes on the GPU, on the host and on a link."""
    device, mesh = Device.running(workload, gpu), mesh_of(workload)
    unit_seconds = host_unit_seconds(workload, gpu, constants)
    if mesh.in_one_process:  # the replicas' threads take turns at the interpreter, in forward at least
        unit_seconds *= (1 + mesh.replicate) / 2
    costs = {}
    for kernel, time in times_on(kernels, device, constants).items():
        loops_on_host = "offs" in kernel.input_names and not has_grouped_kernel(kernel, device)
        blocks = waits_for_gpu(kernel) or loops_on_host
        blocks |= gpu.device == "cpu"  # which is its own host
        on_link = 0.0
        if time.work.kind == "communication":
            on_link = collective_seconds(kernel, gpu, Nodes.of(workload), constants["collectives"])
        offloading = offload_seconds(kernel, gpu, workload) if time.work.kind == "offload" else 0.0
        costs[kernel] = KernelCost(time, unit_seconds * host_units(kernel, time, device), blocks, on_link, offloading)
    return costs


class StepTimeline:
    """A simulated step, with its time broken down by phase and by kernel.

    Every second of the compute stream is counted once: for a kernel, or as waiting for a link, offloading or the host.

    The step starts with both streams idle, as it does in a loop that reads its loss.
    """

    def __init__(
        self,
        program: Program,
        costs: dict[Kernel, KernelCost],
        constants: Constants,
        on_span: Callable[[Span], None] | None = None,
    ) -> None:
        self.by_phase: defaultdict[str, float] = defaultdict(float)
        self.by_kernel: defaultdict[Kernel, float] = defaultdict(float)
        self.host_wait_seconds = 0.0
        self.link_wait_seconds = 0.0
        self.offload_wait_seconds = 0.0
        self.offload_seconds = 0.0  # whether or not the computation hides them
        self.link_seconds: defaultdict[Kernel, float] = defaultdict(float)
        self.costs = costs
        self._contention = constants["collectives"]["contention"]
        self._on_span = on_span
        self._host = self._compute = 0.0
        self._links: defaultdict[bool, float] = defaultdict(float)  # the tensor axis has links of its own
        self._arrivals: dict[int, float] = {}
        self._copy_ends: defaultdict[str, float] = defaultdict(float)  # PCIe carries both directions at once
        self._copy_arrivals: dict[int, float] = {}
        self.op_seconds = [  # for each op of each part, over all its repeats
            [self._play(op, part.repeats * program.trace.repeats(op.phase)) for op in part.ops]
            for part in program.later_step
        ]

    @property
    def seconds(self) -> float:
        return math.fsum(self.by_phase.values())

    def _play(self, op: Op, weight: float) -> float:
        """Advance the clocks past an op that runs `weight` times, and return the seconds that it adds to the step."""
        time, host_seconds, blocks_host, on_link, offloading = self.costs[op.kernel]
        began = self._compute
        if self._arrivals and op.reads and op.stream != "transfer":
            self._wait_for_link(max(self._arrivals.pop(storage, 0.0) for storage in op.reads), weight)
        if self._copy_arrivals and op.reads and op.stream == "compute":
            self._wait_for_offload(max(self._copy_arrivals.pop(storage, 0.0) for storage in op.reads), weight)
        if blocks_host:
            self._host = max(self._host, self._compute)
        self._host += host_seconds
        if (time.seconds or on_link or offloading or blocks_host) and self._host > self._compute:
            self.host_wait_seconds += (self._host - self._compute) * weight
            self._compute = self._host
        if on_link:
            self._communicate(op, on_link, weight)
        elif offloading:
            self._offload(op, offloading, weight)
        elif time.seconds:
            if self._on_span:
                self._on_span(Span(op, "compute", self._compute, time.seconds))
            self._compute += time.seconds
            self.by_kernel[op.kernel] += time.seconds * weight
        if self._compute > began:
            self.by_phase[op.phase] += (self._compute - began) * weight
        return (self._compute - began) * weight

    def _communicate(self, op: Op, seconds: float, weight: float) -> None:
        """Advance the clocks past a collective, which either overlaps the compute stream or blocks it."""
        overlaps = op.stream != "compute"
        # One that the next op waits for belongs to another group, with links of its own, and does not queue.
        link = overlaps and group_of(op.kernel).axes == ("tensor",)
        start = max(self._links[link], self._compute) if overlaps else self._compute
        if self._copy_arrivals and overlaps and op.reads:
            start = max(start, *(self._copy_arrivals.pop(storage, 0.0) for storage in op.reads))
        if self._on_span:
            self._on_span(Span(op, "communication" if overlaps else "compute", start, seconds))
        self.link_seconds[op.kernel] += seconds * weight
        if overlaps:
            self._links[link] = start + seconds
            self._arrivals.update(dict.fromkeys(op.writes, start + seconds))
        # Even beside other work, a collective takes some of the SMs and of the bandwidth.
        self._wait_for_link(self._compute + seconds * (self._contention if overlaps else 1), weight)

    def _offload(self, op: Op, seconds: float, weight: float) -> None:
        """Advance the clocks past a copy, which may overlap the compute stream, or past work on the CPU."""
        is_copy = op.kernel.name != CPU_WORK
        queued = (self._copy_ends[op.kernel.name],) if is_copy else self._copy_ends.values()
        awaited = (times.get(storage, 0.0) for times in (self._arrivals, self._copy_arrivals) for storage in op.reads)
        start = max((self._compute, *queued, *awaited))
        if self._on_span:
            self._on_span(Span(op, op.stream, start, seconds))
        self.offload_seconds += seconds * weight
        if op.stream == "transfer":
            self._copy_ends[op.kernel.name] = start + seconds
            self._copy_arrivals.update(dict.fromkeys(op.writes, start + seconds))
            return
        self._wait_for_offload(start + seconds, weight)
        if not (is_copy and op.kernel.arguments["pinned"]):  # the host launches nothing meanwhile
            self._host = self._compute

    def _wait_for_offload(self, until: float, weight: float) -> None:
        if until > self._compute:
            self.offload_wait_seconds += (until - self._compute) * weight
            self._compute = until

    def _wait_for_link(self, until: float, weight: float) -> None:
        if until > self._compute:
            self.link_wait_seconds += (until - self._compute) * weight
            self._compute = until
