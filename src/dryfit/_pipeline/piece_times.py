"""Seconds that each piece takes, as its share of the undivided step, and seconds that a link takes."""

from typing import NamedTuple

import numpy as np

from dryfit._estimate.speed import speed_from
from dryfit._estimate.timing.collectives import collective_seconds
from dryfit._estimate.timing.kernel_time import fitted_constants
from dryfit._estimate.timing.schedule import Schedule, costs_of
from dryfit._hardware.gpus import Gpu
from dryfit._ir.collectives import CollectiveName, collective
from dryfit._ir.program import Program
from dryfit._ir.trace import NO_CALL, NO_NODE, Kernel, Op
from dryfit._pipeline.cuts import FIRST_PASS
from dryfit._pipeline.pieces import Floats, Pieces, running_total
from dryfit._results.speed import Speed
from dryfit._workload.mesh import Group


class PieceTimes(NamedTuple):
    """Running totals for one micro-batch. `later` is backward in training, and all decoding in generation."""

    forward: Floats
    later: Floats
    closing_seconds: float  # once a step: what is left of DDP's sums, and the optimizer
    undivided: Speed


def times_of(pieces: Pieces, undivided: Program, gpu: Gpu) -> PieceTimes:
    constants = fitted_constants()
    schedule = Schedule(undivided, costs_of(undivided, gpu, constants), constants)
    totals, closing_seconds = np.zeros((2, pieces.count)), 0.0
    for (ops, _), seconds in zip(undivided.later_step, schedule.op_seconds, strict=True):
        end = _closing_start(ops)
        closing_seconds += sum(seconds[end:])
        of_op = pieces.of_op if ops is pieces.trace.ops else pieces.assign(ops)
        rows = [op.phase not in FIRST_PASS for op in ops[:end]]
        np.add.at(totals, (np.array(rows, int), np.array(of_op[:end], int)), seconds[:end])
    forward, later = totals / undivided.trace.workload.accumulate
    speed = speed_from(schedule, undivided, gpu, constants)
    return PieceTimes(running_total(forward), running_total(later), closing_seconds, speed)


def _closing_start(ops: list[Op]) -> int:
    """The ops from here on belong to no module, autograd node or token, and so to no piece."""
    for index in reversed(range(len(ops))):
        if ops[index].call != NO_CALL or ops[index].node != NO_NODE or "decode" in ops[index].phase:
            return index + 1
    return 0


class Link(NamedTuple):
    """The connection between two stages' GPUs."""

    gpu: Gpu
    crosses_nodes: bool
    gpus_per_node: int

    @classmethod
    def between(cls, gpus: tuple[Gpu, Gpu], ranks: tuple[int, int], gpus_per_node: int) -> "Link":
        slower = min(gpus, key=lambda gpu: gpu.pcie_generation)
        if gpus[0] != gpus[1]:  # NVLink joins only cards of one kind
            slower = slower.model_copy(update={"link_gbs": None})
        return cls(slower, ranks[0] // gpus_per_node != ranks[1] // gpus_per_node, gpus_per_node)

    def kernel(self, name: CollectiveName, nbytes: float) -> Kernel:
        stride = self.gpus_per_node if self.crosses_nodes else 1
        return collective(name, int(nbytes), Group(("pipeline",), 2, stride))

    def seconds(self, nbytes: float, name: CollectiveName = "broadcast") -> float:
        constants = fitted_constants()["collectives"]
        return collective_seconds(self.kernel(name, nbytes), self.gpu, self.gpus_per_node, constants) if nbytes else 0.0

    def seconds_by_cut(self, nbytes: Floats) -> Floats:
        sizes, places = np.unique(nbytes, return_inverse=True)
        return np.array([self.seconds(size) for size in sizes])[places]
