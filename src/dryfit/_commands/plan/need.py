"""The least memory that a way of running can take, in closed form.

Each term is one that the replay also has, and what is left out, such as the allocator's waste, can only add.
"""

from typing import NamedTuple

from dryfit._commands.plan.census import Peaks
from dryfit._commands.plan.sketches import Sketch, weights_of
from dryfit._commands.plan.space import Way
from dryfit._transform.optimizer import optimizer_needs
from dryfit._transform.replication import uses_ddp
from dryfit._workload.workload import Workload


class Need(NamedTuple):
    """In bytes. A stage with the share x of the layers needs `fixed + x * (layers + kept * its in_flight)`.

    `lump` is what one stage has to hold whole, at the least, and `uneven` what the fullest usually has over its share.
    """

    fixed: float
    layers: float
    kept: float
    in_flight: tuple[int, ...]  # micro-batches, for each stage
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


def need_of(workload: Workload, way: Way, sketch: Sketch, has_master: bool) -> Need:
    mesh, peaks, units = way.mesh, sketch.peaks, sketch.census.units
    weights, is_fsdp = weights_of(tuple(units), has_master), mesh.sharding == "fsdp"
    held = (weights.stored_bytes - weights.trained_bytes + weights.updated_bytes) / (mesh.shard if is_fsdp else 1)
    largest_block = max((unit.stored_bytes for unit in units[1:]), default=0)
    gathered = (units[0].stored_bytes * (mesh.pipeline == 1) + largest_block) * is_fsdp
    gradients = update = 0.0
    if workload.mode == "train":
        state_bytes, temporary_bytes, _ = optimizer_needs(workload.optimizer, weights.updated_bytes, weights.elements)
        gradients = weights.updated_bytes / (mesh.shard if mesh.sharding in ("fsdp", "zero2") else 1)
        buckets = weights.trained_bytes * uses_ddp(mesh)
        held, update = held + buckets + state_bytes / mesh.shard, temporary_bytes / mesh.shard
    if mesh.pipeline > 1:
        layers = held + gradients * (way.microbatches > mesh.pipeline)
        share_outside_blocks = units[0].stored_bytes / (weights.stored_bytes or 1)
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
