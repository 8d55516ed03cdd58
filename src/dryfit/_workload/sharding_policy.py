"""What each kind of data parallelism does with parameters, gradients and optimizer state."""

from typing import Literal, NamedTuple

MemoryDevice = Literal["gpu", "host", "pinned"]  # the last is host memory from torch's pinned allocator

# When sharded parameters become whole again: once a step, after each rank has updated its slice, or for each unit of
# the model just before it runs.
GatherSchedule = Literal["never", "after_update", "before_use"]


class StatePlacement(NamedTuple):
    """Where one kind of training state is kept between its uses."""

    is_sharded: bool = False  # along the mesh's `shard` axis; otherwise every rank has all of it
    device: MemoryDevice = "gpu"


_WHOLE, _SHARDED = StatePlacement(), StatePlacement(is_sharded=True)


class ShardingPolicy(NamedTuple):
    parameters: StatePlacement = _WHOLE
    gradients: StatePlacement = _WHOLE
    optimizer_state: StatePlacement = _WHOLE
    gather: GatherSchedule = "never"


UNSHARDED = ShardingPolicy()

# By their names in --parallel.
SHARDING_POLICIES = {
    "zero1": ShardingPolicy(_WHOLE, _WHOLE, _SHARDED, "after_update"),
    "zero2": ShardingPolicy(_WHOLE, _SHARDED, _SHARDED, "after_update"),
    "zero3": ShardingPolicy(_SHARDED, _SHARDED, _SHARDED, "before_use"),
    "fsdp": ShardingPolicy(_SHARDED, _SHARDED, _SHARDED, "before_use"),
}
