"""Turns each unit's whole gradients into this rank's shard of them, or lets them pile up while syncing is off."""

from typing import NamedTuple

from dryfit._ir.collectives import collective
from dryfit._ir.trace import GRADIENT_READY, LIFETIME, Label, Op, Role
from dryfit._transform.editing import Edit, copy_kernel
from dryfit._transform.fsdp.gathered_pass import TrainedUnit
from dryfit._transform.fsdp.shards import Shard, Shards, by_holders, unit_label
from dryfit._transform.loop_ops import adding_kernel, freeing
from dryfit._transform.offload import copied, on_cpu

_REDUCE_STREAM = 2


class UnitGradients(NamedTuple):
    """The gradients of one unit's trained weights."""

    shards: list[Shard]
    label: Label
    whole: tuple[int, ...]  # as backward makes them
    piled: tuple[int, ...]  # where they add up while syncing is off, which may be `whole` itself
    kept: tuple[int, ...]  # this rank's shard: one flat buffer on the GPU, or a tensor for each weight on the host


class Reductions:
    """The storages of the units' gradients, in the order in which backward finishes them."""

    def __init__(self, edit: Edit, shards: Shards, trained_units: list[TrainedUnit]) -> None:
        self.edit, self.shards = edit, shards
        trained = (shard for unit in trained_units for shard in unit.shards)
        is_cast = any(
            self.reduced_bytes([shard]) > shard.own.spec.numel * shard.whole.spec.item_bytes for shard in trained
        )
        self.piles_in_place = not (shards.is_first_version or is_cast)  # as autograd adds to any gradient
        self.units = [self._with_storages(unit) for unit in trained_units]
        self.kept = tuple(storage for unit in self.units for storage in unit.kept)

    def _with_storages(self, unit: TrainedUnit) -> UnitGradients:
        shards, label, piled = unit.shards, unit_label(shard.whole for shard in unit.shards), unit.gradients
        sizes = [shard.own.spec.nbytes for shard in shards]
        if self.shards.are_offloaded:
            kept = tuple(self.edit.new_storage(nbytes, "gradient", device=self.shards.device) for nbytes in sizes)
        else:
            kept = self.new(label, sum(sizes), "gradient", _REDUCE_STREAM)
        if self.shards.is_first_version:  # which has one flat gradient
            piled = self.new(label, sum(shard.whole.spec.nbytes for shard in shards), "gradient")
        elif not self.piles_in_place:
            piled = tuple(self.new(label, 4 * shard.whole.spec.numel, "gradient")[0] for shard in shards)
        return UnitGradients(shards, label, unit.gradients, piled, kept)

    def piling_up(self, unit: UnitGradients, place: Op, *, is_first: bool) -> list[Op]:
        """Return the ops that move a unit's new gradients to a pile of its own, if it has one."""
        if self.piles_in_place:
            return []
        nbytes = sum(self.edit.storages[storage].nbytes for storage in unit.piled)
        if is_first:
            return [place.beside(copy_kernel(nbytes), allocates=unit.piled, frees=unit.whole)]
        flat = self.new(unit.label, nbytes, "temporary") if self.shards.is_first_version else ()
        return [place.beside(adding_kernel(nbytes), allocates=flat, frees=unit.whole + flat)]

    def reducing(self, *, is_piled: bool, adds: bool) -> "_Reducing":
        return _Reducing(self, is_piled, adds)

    def reduced_bytes(self, shards: list[Shard]) -> int:
        """Return the size of this rank's slice of these gradients, in the dtype in which they are reduced."""
        least_item_bytes = 4 if self.shards.habits.fsdp_reduce_fp32 else 0
        return sum(shard.own.spec.numel * max(shard.whole.spec.item_bytes, least_item_bytes) for shard in shards)

    def new(self, label: Label, nbytes: int, role: Role, stream: int = 0) -> tuple[int, ...]:
        storage = self.edit.new_storage(nbytes, role, stream)
        self.edit.labels[storage] = label
        return (storage,)


class _Reducing:
    """One backward's reductions, of which each waits for the one before. With `adds`, the shards have gradients."""

    def __init__(self, reductions: Reductions, is_piled: bool, adds: bool) -> None:
        self._reductions, self._shards, self._is_piled, self._adds = reductions, reductions.shards, is_piled, adds
        self._buffer: tuple[int, ...] = ()  # of the latest

    def of_unit(self, unit: UnitGradients, place: Op) -> list[Op]:
        """Return the ops by which a unit's gradients go through one flat buffer into this rank's shard."""
        reductions, whole = self._reductions, unit.piled if self._is_piled else unit.whole
        slices = {holders: reductions.reduced_bytes(own) for holders, own in by_holders(unit.shards).items()}
        flat_bytes = sum(nbytes * holders.sharding.ranks for holders, nbytes in slices.items())
        ops = [] if self._shards.is_first_version else self.ending(place)
        self._buffer = buffer = reductions.new(unit.label, flat_bytes, "temporary")
        # A loop variable in torch's foreach_reduce keeps the last gradient alive.
        copied_count = len(whole) if self._shards.is_first_version else len(whole) - 1
        ops.append(place.beside(copy_kernel(flat_bytes), allocates=buffer, frees=whole[:copied_count]))

        kernels = []
        for (sharding, replicas, _), nbytes in slices.items():
            kernels += [collective("reduce_scatter", nbytes * sharding.ranks, sharding)] if sharding.ranks > 1 else []
            kernels += [collective("all_reduce", nbytes, replicas)] if replicas.ranks > 1 else []
        exchanges = [place.beside(kernel, writes=buffer, stream="communication") for kernel in kernels]
        exchanges = exchanges or [place.beside(copy_kernel(flat_bytes))]
        kept_bytes, slice_bytes = sum(shard.own.spec.nbytes for shard in unit.shards), sum(slices.values())
        uncast = (
            reductions.new(unit.label, slice_bytes, "temporary", _REDUCE_STREAM) if kept_bytes != slice_bytes else ()
        )
        is_passing = self._adds or self._shards.are_offloaded
        reduced = reductions.new(unit.label, kept_bytes, "temporary", _REDUCE_STREAM) if is_passing else unit.kept
        exchanges[0].allocates, exchanges[0].frees = uncast + reduced, uncast + whole[copied_count:]
        ops += [*exchanges, *self._keeping(unit, place, reduced, kept_bytes)]
        # FSDP1 leaves its buffer to the allocator, and waits only when backward ends.
        return [*ops, freeing(place, *buffer)] if self._shards.is_first_version else ops

    def ending(self, place: Op) -> list[Op]:
        """Return the wait for the latest reduction."""
        freed = () if self._shards.is_first_version else self._buffer
        return [place.beside(LIFETIME, reads=self._buffer, frees=freed)] if self._buffer else []

    def _keeping(self, unit: UnitGradients, place: Op, reduced: tuple[int, ...], nbytes: int) -> list[Op]:
        """Return the ops that make a reduction's result the shards' gradient, or add it to that."""
        if not self._shards.are_offloaded:
            adding = place.beside(adding_kernel(nbytes), reads=unit.kept + reduced, frees=reduced)
            ops, kept = [adding] if self._adds else [], unit.kept * len(unit.shards)
        else:
            is_pinned, kept = self._shards.are_pinned and not self._adds, unit.kept
            ops = [copied(place, "to_host", nbytes, pinned=is_pinned, reads=self._buffer, frees=reduced)]
            if self._adds:  # torch waits for a copy in pageable memory, and adds on the CPU
                arrived = self._reductions.edit.new_storage(nbytes, "temporary", device="host")
                ops.append(on_cpu(place, 3 * nbytes, "torch", (arrived,)))
            else:
                ops[0].allocates = kept
        pairs = zip(unit.shards, kept, strict=True)
        return ops + [place.beside(GRADIENT_READY, reads=(s.own.storage,), writes=(own,)) for s, own in pairs]
