"""How a tensor is spread over the ranks of one mesh axis: replicated, sharded along a dimension, or a partial sum.

A trace names storages and not views, so a placement belongs to a storage. Each view finds its own sharded dimension
from its strides. That maps the dimension through any chain of view operators, with no rule for each of them.
"""

import math
from typing import Final, Literal, NamedTuple

from dryfit._ir.trace import TensorSpec
from dryfit._transform.editing import ceil_div

REPLICATE: Final = "replicate"  # every rank has the whole tensor
PARTIAL: Final = "partial"  # every rank has a tensor of the whole shape, and the true one is their sum
UNDECIDED: Final = "undecided"  # any slice can be had for free, as of zeros, so the first reader decides


class Shard(NamedTuple):
    """One dimension of a tensor, seen as `outer` x units x `inner`, whose units are dealt out in `parts` shares.

    Heads that a view has merged with the batch have an `outer`; merged with their features, an `inner`. With fewer
    parts than ranks, neighbouring ranks hold the same share. Uneven shares are counted at the largest.
    """

    dim: int
    parts: int
    outer: int = 1
    inner: int = 1
    extra_units: int = 0  # held beyond an even share: the replicated key and value heads of a fused projection

    def units(self, size: int) -> int:
        return size // (self.outer * self.inner)

    def local_size(self, size: int) -> int:
        return self.outer * (ceil_div(self.units(size), self.parts) + self.extra_units) * self.inner

    def moved_to(self, dim: int, size: int) -> "Shard":
        """Return the same sharding on a dimension of another tensor, which may have fewer units than parts."""
        shard = self if size % (self.outer * self.inner) == 0 else Shard(dim, self.parts)
        return shard._replace(dim=dim, parts=min(shard.parts, shard.units(size)))


class StorageShard(NamedTuple):
    """A storage in which every run of `units` units, each `unit_bytes` long, is dealt out in `parts` shares."""

    unit_bytes: int
    units: int
    parts: int
    extra_units: int = 0
    of_tokens: bool = False  # sequence parallelism's: it gives way to any other shard that the same op reads

    @property
    def run_bytes(self) -> int:
        return self.unit_bytes * self.units

    def scaled(self, amount: int) -> int:
        """Return one rank's share of a size, or of a stride that steps over whole runs."""
        return ceil_div(amount * (ceil_div(self.units, self.parts) + self.extra_units), self.units)


Placement = Literal["replicate", "partial", "undecided"] | StorageShard
# Usually one. Query heads that are grouped by key/value head take two dimensions when the groups are too few.
Shards = tuple[Shard, ...]


def is_by_tokens(placement: Placement | None) -> bool:
    return isinstance(placement, StorageShard) and placement.of_tokens


def by_tokens(placement: Placement) -> Placement:
    return placement._replace(of_tokens=True) if isinstance(placement, StorageShard) else placement


def parts_of(shards: Shards) -> int:
    return math.prod(shard.parts for shard in shards)


def placement_of(spec: TensorSpec, shards: Shards) -> Placement:
    """Return the placement of the storage behind a tensor that has these shards."""
    shards = tuple(shard for shard in shards if spec.strides[shard.dim])
    if not shards:
        return REPLICATE
    starts = [spec.strides[shard.dim] * shard.inner * spec.item_bytes for shard in shards]
    end = max(start * shard.units(spec.shape[shard.dim]) for start, shard in zip(starts, shards, strict=True))
    return StorageShard(min(starts), end // min(starts), parts_of(shards), shards[0].extra_units)


def shards_of(spec: TensorSpec, placement: Placement) -> Shards | None:
    """Return how a view of a storage is sharded, or None if no dimension of it follows the shares.

    Where a view splits the sharded dimension, as into heads and their features, the outermost part that divides evenly
    is the sharded one.
    """
    if not isinstance(placement, StorageShard):
        return ()
    candidates = _dimensions_across_units(spec, placement)
    if not candidates:
        return () if placement.extra_units else None  # a single replicated head is whole on every rank
    (outermost, units), *others = candidates
    if not others:
        return (outermost._replace(parts=min(units, placement.parts)),)
    if len(others) == 1 and placement.unit_bytes > spec.item_bytes and units < placement.parts:
        (within_group, members), sharers = others[0], placement.parts // units
        if placement.parts % units == 0 and members % sharers == 0:
            return outermost._replace(parts=units), within_group._replace(parts=sharers)
    return next(((shard,) for shard, units in candidates if units % placement.parts == 0), None)


def _dimensions_across_units(spec: TensorSpec, stored: StorageShard) -> list[tuple[Shard, int]]:
    """Return the dimensions that step from unit to unit, outermost first, each with the units that it spans."""
    found = []
    for dim in sorted(range(len(spec.shape)), key=lambda dim: -spec.strides[dim]):
        step_bytes = spec.strides[dim] * spec.item_bytes
        span_bytes = step_bytes * spec.shape[dim]
        start, end = max(step_bytes, stored.unit_bytes), min(span_bytes, stored.run_bytes)
        if end > start and not (start % step_bytes or end % start or span_bytes % end):
            extra_units = stored.extra_units if end // start == stored.units else 0
            found.append((Shard(dim, stored.parts, span_bytes // end, start // step_bytes, extra_units), end // start))
    return found


def local_spec(spec: TensorSpec, placement: Placement, wanted: Shards = ()) -> TensorSpec:
    """Return the tensor as one rank sees it. `wanted` narrows it further, which is a view and keeps the strides."""
    shape, strides = list(spec.shape), list(spec.strides)
    own = shards_of(spec, placement) or ()
    for shard in own + wanted:
        shape[shard.dim] = min(shape[shard.dim], shard.local_size(spec.shape[shard.dim]))
    if isinstance(placement, StorageShard):
        for dim, stride in enumerate(spec.strides):
            if stride * spec.item_bytes >= placement.run_bytes:
                strides[dim] = placement.scaled(stride)
                continue
            for shard in own:
                if stride >= spec.strides[shard.dim] * spec.shape[shard.dim]:
                    size = spec.shape[shard.dim]
                    strides[dim] = ceil_div(strides[dim] * shard.local_size(size), size)
    return spec._replace(shape=tuple(shape), strides=tuple(strides))
