"""Whether a program fits a card, and what fills the card."""

import math
from typing import NamedTuple

from dryfit._estimate.replay import Replay, default_steps
from dryfit._estimate.scratch import context_bytes
from dryfit._hardware.gpus import Gpu
from dryfit._ir.program import Program


class Footprint(NamedTuple):
    """When it does not fit, the peaks are those on a card without a limit."""

    peak_allocated_bytes: int
    peak_reserved_bytes: int
    fits: bool
    capacity_bytes: int

    def sparing(self, nbytes: float) -> "Footprint":
        """With so much of the card never even reserved."""
        return self._replace(fits=self.peak_reserved_bytes <= self.capacity_bytes - nbytes) if nbytes else self


def capacity_of(program: Program, gpu: Gpu) -> int:
    return gpu.usable_bytes - context_bytes(gpu, program.mesh, program.trace.workload.mode == "train")


def settled_replay(program: Program, gpu: Gpu, capacity: float, steps: int, expandable: bool) -> tuple[Replay, bool]:
    """The replay that stands for the run, and whether it fits. A limit changes nothing until it is reached."""
    unlimited = Replay(program, gpu, math.inf, expandable=expandable)
    unlimited.run(steps)
    if unlimited.allocator.peak_reserved_bytes <= capacity:
        return unlimited, True
    if unlimited.peak_allocated_bytes <= 1.1 * capacity:  # beyond that, no other packing can help
        limited = Replay(program, gpu, capacity, expandable=expandable)
        if limited.fits(steps):
            return limited, True
    return unlimited, False


def footprint_of(program: Program, gpu: Gpu, steps: int | None = None, *, expandable: bool = False) -> Footprint:
    capacity = capacity_of(program, gpu)
    replay, fits = settled_replay(program, gpu, capacity, steps or default_steps(program), expandable)
    return Footprint(replay.peak_allocated_bytes, replay.allocator.peak_reserved_bytes, fits, capacity)
