"""The cutting of the shards before training, whose freed blocks are the first that the allocator hands out again."""

from collections.abc import Iterator

from dryfit._ir.module_tree import ROOT
from dryfit._ir.sharding_units import Units
from dryfit._ir.trace import LIFETIME, Op
from dryfit._transform.editing import Edit
from dryfit._transform.fsdp.shards import Shards, unit_label
from dryfit._workload.trainer_defaults import BUILT_ON_TRAINER


def cutting_on_gpu(edit: Edit, shards: Shards, units: Units) -> Iterator[Op]:
    """Yield the ops by which each unit visits the GPU whole, to be cut into shards that then go to the host."""
    order = list(shards.by_unit)
    if edit.trace.workload.trainer in BUILT_ON_TRAINER:  # accelerate takes the blocks first
        order.sort(key=lambda unit: unit in (ROOT, units.embedding, units.head))
    for held in (shards.by_unit[unit] for unit in order):
        sizes = [shard.moved_bytes * shard.ranks for shard in held]
        if shards.is_first_version:  # which joins the weights, and cuts that
            sizes, cuts = [*sizes, sum(sizes)], [sum(shard.moved_bytes for shard in held)]
        else:
            cuts = [shard.moved_bytes for shard in held]
        whole, parts = (tuple(edit.new_storage(nbytes, "temporary") for nbytes in each) for each in (sizes, cuts))
        edit.labels |= dict.fromkeys(whole + parts, unit_label(shard.whole for shard in held))
        yield Op(LIFETIME, "forward", allocates=whole)
        yield from (Op(LIFETIME, "forward", allocates=(part,), frees=(part,)) for part in parts)
        yield Op(LIFETIME, "forward", frees=whole)
