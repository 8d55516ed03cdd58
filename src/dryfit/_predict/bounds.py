"""Lower bounds on what `predict` will say of each strategy. They prune a search, and are never shown.

Time is bounded by the busiest stream: in each stretch of the step, the compute stream, the link, or the host. Memory
is bounded by the live bytes, without the allocator. Both add up what the rewrites of the pass and of the loop produce.
"""

from typing import NamedTuple

import numpy as np

from dryfit._estimate.speed import POWER_SHARES
from dryfit._hardware.gpus import Gpu
from dryfit._predict.loop_summary import FIRST, LAST, REPEATED, UPDATE
from dryfit._predict.loop_table import LoopFigures
from dryfit._predict.pass_table import Floats, PassFigures
from dryfit._workload.workload import Workload

# The host may enter a stretch a little ahead, and compiled code fuses a little differently around collectives.
_TIME_SLACK = 0.99


class StepFigures(NamedTuple):
    """Columns with a row for each strategy: one step on all its GPUs, and the bytes on the fullest."""

    seconds: Floats
    joules: Floats
    nbytes: Floats


def lower_bounds(base: Workload, gpu: Gpu, loop: LoopFigures, one: PassFigures) -> StepFigures:
    """Return bounds on each strategy's step, given bounds on `one` micro-batch's pass."""
    seconds = _least_seconds(base, loop, one)
    joules = step_joules(gpu, loop, one, seconds)
    return StepFigures(seconds * _TIME_SLACK, joules * _TIME_SLACK, _least_bytes(base, loop, one))


def undivided_seconds(base: Workload, loop: LoopFigures, one: PassFigures) -> Floats:
    """Return the least time of the step if the model were not cut into stages."""
    busy, link, count = loop.busy_seconds, loop.link_seconds, loop.microbatches

    def microbatch(forward: int) -> Floats:
        backward = forward + 1
        forward_busy, backward_busy = one.forward_seconds + busy[forward], one.backward_seconds + busy[backward]
        apart = np.maximum(forward_busy, link[forward]) + np.maximum(backward_busy, link[backward])
        # An untraced pass has all its time in forward, so its two stretches may only be compared as one.
        together = np.maximum(forward_busy + backward_busy, link[forward] + link[backward])
        seconds: Floats = np.where(one.backward_seconds > 0, apart, together)
        return seconds

    if base.mode == "train":
        earlier = np.minimum(count - 1, 1) * microbatch(FIRST) + np.maximum(count - 2, 0) * microbatch(REPEATED)
    else:
        earlier = (count - 1) * microbatch(LAST)
    seconds: Floats = np.maximum(earlier + microbatch(LAST) + busy[UPDATE], count * one.host_seconds)
    return seconds


def pass_seconds(one: PassFigures) -> Floats:
    return np.maximum(one.forward_seconds + one.backward_seconds, one.host_seconds)


def fills_and_drains(base: Workload) -> bool:
    """Return whether a pipeline fills and drains once a step. Interleaving and decoding hide some of that."""
    return base.mode != "generate" and base.schedule != "interleaved"


def _least_seconds(base: Workload, loop: LoopFigures, one: PassFigures) -> Floats:
    """Bound a pipeline too, in which a stage waits for one pass of those before it and then works on every micro-batch.

    That is least when each stage has 1 - 1/microbatches of the work of the one before, which gives a geometric series.
    """
    first_share = 1 - (1 - 1 / loop.microbatches) ** loop.stages if fills_and_drains(base) else 1
    return np.maximum(undivided_seconds(base, loop, one) / loop.stages, pass_seconds(one) / first_share)


def step_joules(gpu: Gpu, loop: LoopFigures, one: PassFigures, seconds: Floats) -> Floats:
    waiting_watts = POWER_SHARES["host"] * gpu.watts
    return loop.gpus * (waiting_watts * seconds + loop.microbatches * one.busy_joules / loop.stages)


def undivided_bytes(loop: LoopFigures, one: PassFigures) -> Floats:
    return np.maximum(loop.update_bytes, loop.least_bytes + one.peak_bytes)


def held_bytes(base: Workload, loop: LoopFigures) -> Floats:
    """Return the weights and state that a pipeline holds while the most micro-batches are in flight.

    Gradients exist by then only if forward and backward have begun to alternate.
    """
    is_steady = (loop.microbatches > loop.stages) & (base.schedule != "gpipe")
    return loop.resident_bytes + np.where(is_steady, loop.gradient_bytes, 0)


def _least_bytes(base: Workload, loop: LoopFigures, one: PassFigures) -> Floats:
    held = held_bytes(base, loop)
    average = np.maximum(loop.update_bytes, held + one.kept_bytes * loop.in_flight.min(axis=0)) / loop.stages
    # At best, the identical blocks that no cut divides are shared out so that all stages are equally full.
    uncut_blocks = 0 if base.schedule == "interleaved" else np.maximum(loop.identical_blocks - loop.stages, 0)
    block_bytes = loop.block_weight_share * held + np.maximum(one.block_kept_bytes, 1e-9) * loop.in_flight
    balanced = uncut_blocks / (1 / block_bytes).sum(axis=0)
    divided = np.maximum.reduce([average, balanced, one.largest_bytes])
    return np.where(loop.stages > 1, divided, undivided_bytes(loop, one))
