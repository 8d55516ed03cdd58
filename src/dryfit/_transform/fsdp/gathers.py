"""Makes each unit's weights whole for its visits: copies from the host, all-gathers, and copies out of a buffer."""

from functools import cache

from dryfit._ir.collectives import collective
from dryfit._ir.trace import BACKWARD_PHASES, GRADIENT_READY, LIFETIME, Label, Op
from dryfit._transform.editing import Edit, ceil_div, copy_kernel
from dryfit._transform.fsdp.shards import Shard, Shards, by_holders, unit_label
from dryfit._transform.fsdp.visits import Visit
from dryfit._transform.offload import copied

_GATHER_STREAM = 1


class Gathers:
    """The ops that gather a model's units. They go into the `before` and `after` of an edit."""

    def __init__(self, edit: Edit, shards: Shards) -> None:
        self._edit, self._shards = edit, shards
        self._copy_kernel = cache(copy_kernel)
        self._weights = {unit: tuple(s.whole.storage for s in held) for unit, held in shards.by_unit.items()}
        self.all_weights = tuple(storage for weights in self._weights.values() for storage in weights)
        self._labels = {unit: unit_label(s.whole for s in held) for unit, held in shards.by_unit.items()}

    def around(self, visits: list[Visit]) -> None:
        """Gather each unit for each of its visits, while the visit before it runs."""
        edit, ops = self._edit, self._edit.trace.ops
        (self._into_place if self._shards.is_first_version else self._through_buffers)(visits)
        for visit in visits:
            if visit.gathers:
                edit.after[visit.last].append(ops[visit.last].beside(LIFETIME, frees=self._weights[visit.unit]))

    def all_at_once(self) -> list[Op]:
        """Return the ops that gather every unit, one after another, into weights that are resident."""
        ops, place = [], Op(LIFETIME, "forward")
        for unit in self._weights:
            buffer = self._buffer(unit)
            exchange, staged = self._exchange(place, unit, buffer, buffer)
            ops += [*exchange, *self._copy_out(place, unit, buffer, allocates=False)]
            ops.append(place.beside(LIFETIME, frees=buffer + staged))
        return ops

    def _through_buffers(self, visits: list[Visit]) -> None:
        """FSDP2 gathers into a flat buffer, and copies the weights out of it."""
        edit, ops = self._edit, self._edit.trace.ops
        buffers = {visit: self._buffer(visit.unit) for visit in visits if visit.gathers}

        def gather(visit: Visit | None, place: Op) -> list[Op]:
            return self._exchange(place, visit.unit, buffers[visit], buffers[visit])[0] if visit in buffers else []

        if visits:
            edit.before[0] += gather(visits[0], ops[0])
        for visit, following in zip(visits, [*visits[1:], None], strict=False):
            place, before = ops[visit.first], edit.before[visit.first]
            prefetch = gather(following, place)
            if not visit.gathers:
                before += prefetch
                continue
            before += self._copy_out(place, visit.unit, buffers[visit])
            release = place.beside(LIFETIME, frees=buffers[visit])
            # Backward frees a buffer at once. Forward frees it once the next gather has begun, or else when it ends.
            if place.phase in BACKWARD_PHASES:
                before += [release, *prefetch]
            elif following is None or following.gathers:
                before += [*prefetch, release]
            else:
                forward_end = next(i for i in range(visit.first, len(ops)) if ops[i + 1].phase in BACKWARD_PHASES)
                edit.before[forward_end].append(ops[forward_end].beside(LIFETIME, frees=buffers[visit]))

    def _into_place(self, visits: list[Visit]) -> None:
        """FSDP1 gathers straight into the weights. Backward prefetches a unit; in forward the host only runs ahead."""
        edit, ops = self._edit, self._edit.trace.ops
        for storage in self.all_weights:
            edit.storages[storage] = edit.storages[storage]._replace(stream=_GATHER_STREAM)
        backward_start = next((index for index, op in enumerate(ops) if op.phase in BACKWARD_PHASES), len(ops))
        for previous, visit in zip([None, *visits], visits, strict=False):
            if not visit.gathers:
                continue
            start, is_backward = previous.first if previous else 0, visit.first >= backward_start
            start = max(start, backward_start) if is_backward else start
            if previous and edit.trace.has_adapters:  # each is a unit, so a block's gather follows the adapter before
                ready = (i for i in range(visit.first, start, -1) if ops[i].kernel is GRADIENT_READY)
                start = next(ready, start) if is_backward else visit.first
            is_prefetched = (
                is_backward and previous is not None and (previous.unit != visit.unit or previous.last < start)
            )
            weights, token = self._weights[visit.unit], (edit.new_storage(0, "temporary"),)
            early, late = (weights, ()) if is_prefetched else ((), weights)
            exchange, staged = self._exchange(ops[start], visit.unit, token, token + early)
            edit.before[start] += exchange
            edit.after[visit.last].append(ops[visit.last].beside(LIFETIME, frees=staged))
            edit.before[visit.first].append(ops[visit.first].beside(LIFETIME, reads=token, allocates=late, frees=token))

    def _buffer(self, unit: int) -> tuple[int, ...]:
        """Return the flat buffer for a unit's gather. Weights that no other rank shares need none."""
        shared = [shard for shard in self._shards.by_unit[unit] if shard.ranks > 1]
        if not shared:
            return ()
        buffer = self._edit.new_storage(self._whole_bytes(shared), "temporary", _GATHER_STREAM)
        self._edit.labels[buffer] = self._labels[unit]
        return (buffer,)

    def _exchange(
        self, place: Op, unit: int, writes: tuple[int, ...], allocates: tuple[int, ...]
    ) -> tuple[list[Op], tuple[int, ...]]:
        """Return a unit's all-gathers after the making of their inputs, and the inputs that outlast them."""
        ops, lasting = list[Op](), tuple[int, ...]()
        for holders, shards in by_holders(self._shards.by_unit[unit]).items():
            if holders.sharding.ranks == 1:
                continue
            staging, staged = self._staged(place, shards)
            kernel = collective("all_gather", self._whole_bytes(shards), holders.sharding)
            gather = place.beside(kernel, reads=staged[:1], writes=writes, allocates=allocates, stream="communication")
            # FSDP1 keeps a shard that it has brought from the host, and not cast, for as long as the weights.
            if self._shards.is_first_version and self._shards.are_offloaded:
                lasting += tuple(own for own, shard in zip(staged, shards, strict=True) if not self._is_cast(shard))
            gather.frees = tuple(storage for storage in staged if storage not in lasting)
            ops, allocates = [*ops, *staging, gather], ()
        return ops, lasting

    def _staged(self, place: Op, shards: list[Shard]) -> tuple[list[Op], tuple[int, ...]]:
        """Return the ops that give the GPU these shards in the dtype of the gather, and the storages that they fill."""
        if not self._shards.are_offloaded:
            cast_bytes = sum(self._input_bytes(shard) for shard in shards if self._is_cast(shard))
            flat = (self._edit.new_storage(cast_bytes, "temporary", _GATHER_STREAM),) if cast_bytes else ()
            return [place.beside(LIFETIME, allocates=flat)] if flat else [], flat
        ops, staged = list[Op](), tuple[int, ...]()
        for shard in shards:
            copies = self._copies_of(shard, _GATHER_STREAM)
            ops.append(place.beside(LIFETIME, allocates=copies, frees=copies[:-1]))
            staged += copies[-1:]
        nbytes = sum(shard.moved_bytes for shard in shards)
        return [*ops, copied(place, "to_gpu", nbytes, pinned=self._shards.are_pinned, writes=staged[:1])], staged

    def _copy_out(self, place: Op, unit: int, buffer: tuple[int, ...], *, allocates: bool = True) -> list[Op]:
        """Return the ops that fill a unit's weights. Unshared ones come from their shards, with no prefetch."""
        held, ops = self._shards.by_unit[unit], list[Op]()
        unshared = [shard for shard in held if shard.ranks == 1]
        latest: tuple[int, ...] = ()  # a variable holds each input until the next is made
        for shard in unshared if allocates else ():
            copies = self._copies_of(shard, 0)
            ops.append(place.beside(LIFETIME, allocates=copies, frees=copies[:-1] + latest))
            ops.append(place.beside(LIFETIME, allocates=(shard.whole.storage,)))
            latest = copies[-1:]
        ops += [place.beside(LIFETIME, frees=latest)] if latest else []
        if unshared and self._shards.are_offloaded:
            nbytes = sum(shard.moved_bytes for shard in unshared)
            ops.append(copied(place, "to_gpu", nbytes, pinned=self._shards.are_pinned, overlaps=False))
        shared = tuple(shard.whole.storage for shard in held if shard.ranks > 1 and allocates)
        return [*ops, place.beside(self._copy_kernel(self._whole_bytes(held)), reads=buffer, allocates=shared)]

    def _copies_of(self, shard: Shard, stream: int) -> tuple[int, ...]:
        """Return a shard's temporaries on the way to its gather: its copy from the host, and its cast."""
        sizes = [shard.moved_bytes] * self._shards.are_offloaded + [self._input_bytes(shard)] * self._is_cast(shard)
        copies = tuple(self._edit.new_storage(nbytes, "temporary", stream) for nbytes in sizes)
        self._edit.labels |= dict.fromkeys(copies, Label(shard.whole.name))
        return copies

    def _is_cast(self, shard: Shard) -> bool:
        return shard.moved_bytes == shard.own.spec.nbytes and shard.own.spec.dtype != shard.whole.spec.dtype

    def _input_bytes(self, shard: Shard) -> int:
        return ceil_div(self._edit.storages[shard.whole.storage].nbytes, shard.ranks)

    def _whole_bytes(self, shards: list[Shard]) -> int:
        return sum(self._edit.storages[shard.whole.storage].nbytes for shard in shards)
