"""Estimates the time of each piece, as its share of the undivided step, and the time to send between stages."""

from typing import NamedTuple

import numpy as np

from dryfit._estimate.speed import speed_from
from dryfit._estimate.timing.collectives import Nodes, collective_seconds
from dryfit._estimate.timing.kernel_time import fitted_constants
from dryfit._estimate.timing.schedule import StepTimeline, costs_of
from dryfit._hardware.gpus import Gpu
from dryfit._ir.collectives import CollectiveName, collective
from dryfit._ir.program import Program
from dryfit._ir.trace import NO_CALL, NO_NODE, Kernel, Op
from dryfit._pipeline.cuts import FIRST_PASS
from dryfit._pipeline.pieces import Floats, Pieces, running_total
from dryfit._results.speed import Speed
from dryfit._workload.mesh import Group


class PieceTimes(NamedTuple):
    """Running totals of the pieces' seconds for one micro-batch.

    `later` is the backward pass in training, and all of decoding in generation.
    """

    forward: Floats
    later: Floats
    step_end_seconds: float  # once a step: the wait for DDP's last all-reduce, and the optimizer
    undivided: Speed


def times_of(pieces: Pieces, undivided: Program, gpu: Gpu) -> PieceTimes:
    """Time the undivided step, and attribute each op's seconds to its piece."""
    constants = fitted_constants()
    timeline = StepTimeline(undivided, costs_of(undivided, gpu, constants), constants)
    totals, step_end_seconds = np.zeros((2, pieces.count)), 0.0
    for (ops, _), seconds in zip(undivided.later_step, timeline.op_seconds, strict=True):
        end = _step_end_index(ops)
        step_end_seconds += sum(seconds[end:])
        of_op = pieces.of_op if ops is pieces.trace.ops else pieces.assign(ops)
        rows = [op.phase not in FIRST_PASS for op in ops[:end]]
        np.add.at(totals, (np.array(rows, int), np.array(of_op[:end], int)), seconds[:end])
    forward, later = totals / undivided.trace.workload.accumulate
    speed = speed_from(timeline, undivided, gpu, constants)
    return PieceTimes(running_total(forward), running_total(later), step_end_seconds, speed)


def _step_end_index(ops: list[Op]) -> int:
    """Return the index of the first closing op, such as the optimizer's. Those ops belong to no piece."""
    for index in reversed(range(len(ops))):
        if ops[index].call != NO_CALL or ops[index].node != NO_NODE or "decode" in ops[index].phase:
            return index + 1
    return 0


class Link(NamedTuple):
    """The connection between two stages' GPUs."""

    gpu: Gpu
    crosses_nodes: bool
    nodes: Nodes

    @classmethod
    def between(cls, gpus: tuple[Gpu, Gpu], ranks: tuple[int, int], nodes: Nodes) -> "Link":
        """Return the link between two ranks, which runs at the speed of the slower GPU."""
        slower = min(gpus, key=lambda gpu: gpu.pcie_generation)
        if gpus[0] != gpus[1]:  # NVLink joins only cards of one kind
            slower = slower.model_copy(update={"link_gbs": None})
        return cls(slower, ranks[0] // nodes.gpus != ranks[1] // nodes.gpus, nodes)

    def kernel(self, name: CollectiveName, nbytes: float) -> Kernel:
        stride = self.nodes.gpus if self.crosses_nodes else 1
        return collective(name, int(nbytes), Group(("pipeline",), 2, stride))

    def seconds(self, nbytes: float, name: CollectiveName = "broadcast") -> float:
        constants = fitted_constants()["collectives"]
        return collective_seconds(self.kernel(name, nbytes), self.gpu, self.nodes, constants) if nbytes else 0.0

    def seconds_by_cut(self, nbytes: Floats) -> Floats:
        """Return the time to send each cut's bytes. Equal sizes are timed once."""
        sizes, places = np.unique(nbytes, return_inverse=True)
        return np.array([self.seconds(size) for size in sizes])[places]
