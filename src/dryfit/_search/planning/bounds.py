"""The least memory and the least time that a way of running can take, in closed form.

Each term is one that the replay or the schedule also has, and what is left out can only add: the allocator's waste, the
launches of small copies, and waits that no sum shows.
"""

from functools import lru_cache
from typing import NamedTuple

from dryfit._estimate.census import Peaks, Unit
from dryfit._estimate.speed import POWER_SHARES
from dryfit._estimate.timing.collectives import collective_seconds
from dryfit._estimate.timing.device import Device
from dryfit._estimate.timing.kernel_time import fitted_constants
from dryfit._hardware.gpus import Gpu
from dryfit._record.workload import Workload
from dryfit._search.planning.sketches import PassTimes, Sketch
from dryfit._search.planning.space import Way
from dryfit._transform.editing import collective
from dryfit._transform.optimizer import optimizer_needs


class Need(NamedTuple):
    """A stage with the share x of the layers needs `fixed + x * (layers + kept * its micro-batches in flight)`.

    `lump` is what one stage has to hold whole, at the least, and `uneven` what the fullest usually has over its share.
    """

    fixed: float
    layers: float
    kept: float
    in_flight: tuple[int, ...]
    lump: float = 0
    uneven: float = 0

    def shares_that_fit(self, limit_bytes: float) -> list[float]:
        return [max(limit_bytes - self.fixed, 0) / (self.layers + self.kept * n or 1) for n in self.in_flight]

    @property
    def least_bytes(self) -> float:
        """With the layers shared out so that all stages are equally full."""
        return max(self.fixed + 1 / sum(1 / (self.layers + self.kept * n or 1) for n in self.in_flight), self.lump)

    @property
    def even_bytes(self) -> float:
        return self.fixed + self.uneven + (self.layers + self.kept * max(self.in_flight)) / len(self.in_flight)


class _Weights(NamedTuple):
    stored: float
    trained: float
    updated: float  # what the optimizer works on, which under FSDP's mixed precision is fp32
    elements: float
    tensors: float


@lru_cache(maxsize=256)
def _weights(units: tuple[Unit, ...], has_master: bool) -> _Weights:
    stored, trained, elements, tensors = (sum(unit[field] * unit.copies for unit in units) for field in range(4))
    return _Weights(stored, trained, 4 * elements if has_master else trained, elements, tensors)


def need_of(workload: Workload, way: Way, sketch: Sketch, has_master: bool) -> Need:
    mesh, peaks, units = way.mesh, sketch.peaks, sketch.census.units
    weights, is_fsdp = _weights(tuple(units), has_master), mesh.sharding == "fsdp"
    held = (weights.stored - weights.trained + weights.updated) / (mesh.shard if is_fsdp else 1)
    blocks = sorted((unit.stored_bytes for unit in units[1:]), reverse=True)
    gathered = (units[0].stored_bytes * (mesh.pipeline == 1) + sum(blocks[-1:])) * is_fsdp
    gradients = update = 0.0
    if workload.mode == "train":
        state_bytes, temporary_bytes, _ = optimizer_needs(workload.optimizer, weights.updated, weights.elements)
        gradients = weights.updated / (mesh.shard if mesh.sharding in ("fsdp", "zero2") else 1)
        buckets = weights.trained * (mesh.replicas > 1 and mesh.sharding in (None, "zero1") and not mesh.in_one_process)
        held, update = held + buckets + state_bytes / mesh.shard, temporary_bytes / mesh.shard
    if mesh.pipeline > 1:
        layers = held + gradients * (way.microbatches > mesh.pipeline)
        share_outside_blocks = units[0].stored_bytes / (weights.stored or 1)
        need = _stage_need(workload, way, peaks, layers, gathered)
        extra = (held + gradients + update) * (share_outside_blocks / 2 + 1 / sum(unit.copies for unit in units))
        extra += units[0].stored_bytes * is_fsdp + (held + gradients + update - layers) / mesh.pipeline
        return need._replace(uneven=need.uneven + extra)
    if way.microbatches > 1 or workload.keep_grads:
        busiest = peaks.without_gradients + gradients
    else:
        busiest = peaks.without_gradients if mesh.sharding in ("fsdp", "zero2") else peaks.with_gradients
    return Need(0, held + max(busiest + gathered, gradients + update), 0, (1,))


def _stage_need(workload: Workload, way: Way, peaks: Peaks, layers: float, gathered: float) -> Need:
    stages, count = way.mesh.pipeline, way.microbatches
    alternates = workload.mode == "train" and workload.schedule != "gpipe"
    in_flight = tuple(min(stages - stage, count) if alternates else count for stage in range(stages))
    kept, buffers = peaks.kept * (workload.mode != "infer"), count * peaks.between_blocks
    outputs = count * peaks.returned * (workload.mode == "infer")
    uneven = buffers + outputs + peaks.without_gradients - peaks.kept
    return Need(
        gathered + buffers - peaks.between_blocks * (workload.mode != "train"), layers, kept, in_flight, outputs, uneven
    )


@lru_cache(maxsize=2**16)
def _link_seconds(name: str, nbytes: float, ranks: int, stride: int, card: "Card") -> float:
    if ranks == 1 or not nbytes:
        return 0.0
    kernel = collective(name, int(nbytes), ranks, stride)
    return collective_seconds(kernel, card.gpu, card.gpus_per_node, fitted_constants()["collectives"])


class Card:
    """A kind of GPU in nodes of one size. It is hashed by identity, which is quick."""

    def __init__(self, gpu: Gpu, gpus_per_node: int) -> None:
        self.gpu, self.gpus_per_node, self.device = gpu, gpus_per_node, Device(gpu)


class Pace(NamedTuple):
    """A step's seconds at the least and as estimated, and its least joules."""

    least_seconds: float
    seconds: float
    joules: float


def pace_of(
    workload: Workload, way: Way, sketch: Sketch, times: PassTimes, card: Card, has_master: bool, shares: list[float]
) -> Pace:
    """`shares` is the most of the layers that each stage has room for."""
    mesh, count, units = way.mesh, way.microbatches, sketch.census.units
    weights, contention = _weights(tuple(units), has_master), fitted_constants()["collectives"]["contention"]
    is_training, forward, backward = workload.mode == "train", times.forward_seconds, times.backward_seconds
    for nbytes, forward_runs, backward_runs in sketch.collectives if mesh.tensor > 1 else ():
        seconds = _link_seconds("all_reduce", nbytes, mesh.tensor, 1, card)
        forward, backward = forward + seconds * forward_runs, backward + seconds * backward_runs

    cached = card.device.cached_share(2 * weights.stored / max(weights.tensors, len(units)))
    seconds_per_byte = (1 - cached / 2) / card.device.bytes_per_second * (card.gpu.calibration is None)
    forward_link = backward_link = closing_link = closing = moved = 0.0
    if mesh.sharding == "fsdp":
        gathers = [
            _link_seconds("all_gather", unit.stored_bytes, mesh.shard, mesh.tensor, card) * unit.copies
            for unit in units
        ]
        forward_link, backward_link = sum(gathers[1:]), sum(gathers[1:]) * is_training
        forward += gathers[0] + 2 * weights.stored * seconds_per_byte  # nothing hides the first gather
        backward += 2 * (weights.stored - units[0].stored_bytes) * seconds_per_byte * is_training
    if is_training:
        gradients = weights.trained
        if mesh.sharding in ("fsdp", "zero2"):
            for unit in units:
                scatter = _link_seconds("reduce_scatter", unit.trained_bytes, mesh.shard, mesh.tensor, card)
                across = _link_seconds(
                    "all_reduce", unit.trained_bytes / mesh.shard, mesh.replicate, mesh.tensor * mesh.shard, card
                )
                backward_link += (scatter + across) * unit.copies
            backward, gradients = backward + 2 * weights.trained * seconds_per_byte, weights.updated / mesh.shard
        elif mesh.replicas > 1 and not mesh.in_one_process:
            closing_link, moved = (
                _link_seconds("all_reduce", weights.trained, mesh.replicas, mesh.tensor, card),
                4 * weights.trained,
            )
        moved += 3 * gradients * (count - 1)  # each later micro-batch's are added
        closing = (
            optimizer_needs(workload.optimizer, weights.updated, weights.elements)[2] / mesh.shard * seconds_per_byte
        )
        if mesh.sharding in ("zero1", "zero2") and closing:
            closing += _link_seconds("all_gather", weights.trained, mesh.shard, mesh.tensor, card)

    def beside(busy: float, link: float) -> float:
        return max(busy + contention * link, link)

    one_pass = beside(forward, forward_link) + beside(backward, backward_link)
    closing += beside(backward, closing_link) - backward + moved * seconds_per_byte
    whole = max(count * one_pass + closing, count * times.host_seconds)
    least, expected = _through_stages(workload, way, whole, max(one_pass, times.host_seconds), shares)
    powered, busy = count * times.powered_seconds, count * (times.forward_seconds + times.backward_seconds)
    waiting = max(least * mesh.pipeline - busy, 0) * POWER_SHARES["host"]
    return Pace(least, expected, card.gpu.watts * mesh.replicas * mesh.tensor * (powered + waiting))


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
    return least, max(least, whole * heaviest + one_pass * (1 - heaviest) * (1 if fills else 0.25))
