"""The least time that a way of running can take, in closed form.

Each term is one that the schedule also has, and what is left out can only add: the launches of small copies, and waits
that no sum shows.
"""

from functools import lru_cache
from typing import NamedTuple

from dryfit._commands.plan.sketches import PassTimes, Sketch, weights_of
from dryfit._commands.plan.space import Way
from dryfit._estimate.speed import POWER_SHARES
from dryfit._estimate.timing.collectives import collective_seconds
from dryfit._estimate.timing.device import Device
from dryfit._estimate.timing.kernel_time import fitted_constants
from dryfit._hardware.gpus import Gpu
from dryfit._ir.collectives import collective
from dryfit._transform.optimizer import optimizer_needs
from dryfit._transform.replication import uses_ddp
from dryfit._workload.mesh import Group
from dryfit._workload.workload import Workload

_UNFILLED_WAIT = 0.25  # the share of a pass that is still lost where interleaving or decoding hides the filling


class Card:
    """A kind of GPU in nodes of one size. It is hashed by identity, which is quick."""

    def __init__(self, gpu: Gpu, gpus_per_node: int) -> None:
        self.gpu, self.gpus_per_node, self.device = gpu, gpus_per_node, Device(gpu)


class Pace(NamedTuple):
    """A step's seconds at the least and as estimated, and its least joules."""

    least_seconds: float
    seconds: float
    joules: float


class _Half(NamedTuple):
    """Forward or backward: the seconds on the compute stream, and those on a link beside it."""

    busy_seconds: float
    link_seconds: float

    @property
    def seconds(self) -> float:
        contention: float = fitted_constants()["collectives"]["contention"]
        return max(self.busy_seconds + contention * self.link_seconds, self.link_seconds)


def pace_of(
    workload: Workload, way: Way, sketch: Sketch, times: PassTimes, card: Card, has_master: bool, shares: list[float]
) -> Pace:
    """`shares` is the most of the layers that each stage has room for."""
    mesh, count, rank = way.mesh, way.microbatches, _Rank(workload, way, sketch, card, has_master)
    forward, backward = rank.halves(times)
    one_pass = forward.seconds + backward.seconds
    whole = max(count * one_pass + rank.closing_seconds(backward), count * times.host_seconds)
    least, expected = _through_stages(workload, way, whole, max(one_pass, times.host_seconds), shares)
    powered, busy = count * times.powered_seconds, count * (times.forward_seconds + times.backward_seconds)
    waiting = max(least * mesh.pipeline - busy, 0) * POWER_SHARES["host"]
    return Pace(least, expected, card.gpu.watts * mesh.replicas * mesh.tensor * (powered + waiting))


class _Rank:
    """What one GPU spends beyond its kernels, were the model not cut into stages."""

    def __init__(self, workload: Workload, way: Way, sketch: Sketch, card: Card, has_master: bool) -> None:
        self._workload, self._way, self._sketch, self._card = workload, way, sketch, card
        self._is_training, self._units = workload.mode == "train", sketch.census.units
        self._scatters = self._is_training and way.mesh.sharding in ("fsdp", "zero2")
        self._weights = weights = weights_of(tuple(self._units), has_master)
        cached = card.device.cached_share(2 * weights.stored_bytes / max(weights.tensors, len(self._units)))
        # A calibrated machine may beat its stated bandwidth, so its copies give no bound.
        self._seconds_per_byte = (1 - cached / 2) / card.device.bytes_per_second * (card.gpu.calibration is None)

    def halves(self, times: PassTimes) -> tuple[_Half, _Half]:
        """One micro-batch's forward and backward. A copy moves its bytes twice."""
        mesh, weights = self._way.mesh, self._weights
        forward, backward, forward_link, backward_link = times.forward_seconds, times.backward_seconds, 0.0, 0.0
        for nbytes, forward_runs, backward_runs in self._sketch.all_reduces if mesh.tensor > 1 else ():
            seconds = _link_seconds("all_reduce", nbytes, mesh.tensor, 1, self._card)
            forward, backward = forward + seconds * forward_runs, backward + seconds * backward_runs
        if mesh.sharding == "fsdp":
            root, *blocks = (self._among_shards("all_gather", unit.stored_bytes) * unit.copies for unit in self._units)
            forward_link = sum(blocks)
            forward += root + 2 * weights.stored_bytes * self._seconds_per_byte  # nothing hides the first gather
            if self._is_training:  # the root stays whole until backward is over
                backward_link = forward_link
                backward += 2 * (weights.stored_bytes - self._units[0].stored_bytes) * self._seconds_per_byte
        if self._scatters:
            for unit in self._units:
                backward_link += self._scatter_seconds(unit.trained_bytes) * unit.copies
            backward += 2 * weights.trained_bytes * self._seconds_per_byte
        return _Half(forward, forward_link), _Half(backward, backward_link)

    def closing_seconds(self, backward: _Half) -> float:
        """Once a step: the optimizer, what the last backward cannot hide of DDP's sum, and adding up gradients."""
        if not self._is_training:
            return 0.0
        mesh, weights = self._way.mesh, self._weights
        moved_by_update = optimizer_needs(self._workload.optimizer, weights.updated_bytes, weights.elements).moved_bytes
        seconds = moved_by_update / mesh.shard * self._seconds_per_byte
        if mesh.sharding in ("zero1", "zero2") and seconds:
            seconds += self._among_shards("all_gather", weights.trained_bytes)
        summing_seconds = moved_bytes = 0.0
        if uses_ddp(mesh):
            summing_seconds = _link_seconds("all_reduce", weights.trained_bytes, mesh.replicas, mesh.tensor, self._card)
            moved_bytes = 4 * weights.trained_bytes  # copied into the buckets and out again
        gradient_bytes = weights.updated_bytes / mesh.shard if self._scatters else weights.trained_bytes
        moved_bytes += 3 * gradient_bytes * (self._way.microbatches - 1)
        unhidden_seconds = _Half(backward.busy_seconds, summing_seconds).seconds - backward.busy_seconds
        return seconds + (unhidden_seconds + moved_bytes * self._seconds_per_byte)

    def _among_shards(self, name: str, nbytes: float) -> float:
        return _link_seconds(name, nbytes, self._way.mesh.shard, self._way.mesh.tensor, self._card)

    def _scatter_seconds(self, nbytes: float) -> float:
        """Gradients are scattered among the shards, and each slice is summed with its replicas'."""
        mesh = self._way.mesh
        across = _link_seconds("all_reduce", nbytes / mesh.shard, mesh.replicate, mesh.tensor * mesh.shard, self._card)
        return self._among_shards("reduce_scatter", nbytes) + across


@lru_cache(maxsize=2**16)
def _link_seconds(name: str, nbytes: float, ranks: int, stride: int, card: Card) -> float:
    if ranks == 1 or not nbytes:
        return 0.0
    kernel = collective(name, int(nbytes), Group((), ranks, stride))  # type: ignore[arg-type]
    return collective_seconds(kernel, card.gpu, card.gpus_per_node, fitted_constants()["collectives"])


def _through_stages(
    workload: Workload, way: Way, whole: float, one_pass: float, shares: list[float]
) -> tuple[float, float]:
    """A stage waits for one pass of each stage before it, and then works on every micro-batch.

    That is least when each stage has 1 - 1/count of the work of the one before, which gives the geometric series.
    """
    stages, count = way.mesh.pipeline, way.microbatches
    if stages == 1:
        return whole, whole
    left, heaviest = 1.0, 0.0
    for number, share in enumerate(sorted(shares)):  # what the fuller stages cannot hold falls to the others
        heaviest = min(share, left / (stages - number))
        left -= heaviest
    fills = workload.mode != "generate" and workload.schedule != "interleaved"
    filling = one_pass / (1 - (1 - 1 / count) ** stages) if fills else one_pass
    least = max(filling, count * one_pass * heaviest, whole / stages)
    return least, max(least, whole * heaviest + one_pass * (1 - heaviest) * (1 if fills else _UNFILLED_WAIT))
