"""ZeRO-1 and ZeRO-2: all trained weights lie in one flat buffer, and each rank updates a contiguous part of it."""

from collections import Counter
from functools import partial

from dryfit._ir.collectives import collective
from dryfit._ir.experts import holders_of
from dryfit._ir.outlines import unmerged
from dryfit._ir.trace import LIFETIME, Op, Parameter
from dryfit._transform.editing import ceil_div
from dryfit._transform.loop_ops import adding_kernel, followed_by, freeing
from dryfit._transform.loops.deepspeed.zero import ZeroLoop, copying
from dryfit._transform.offload import copied
from dryfit._transform.optimizer import STEP, Update


class Stage1And2(ZeroLoop):
    """Stage 2 reduces every micro-batch's gradients, and stage 1 only their sum."""

    def allocate(self) -> None:
        self._numel, touched_numel = self._partition()
        largest = max((parameter.spec.numel for parameter in unmerged(self.stored, self.trained)), default=0)
        self._largest_piece = min(largest, self._numel)
        count = 2 if self.settings.overlaps else 1
        self._buckets = tuple(self.labelled(self.bucket_bytes, "gradient", "(reduce bucket)") for _ in range(count))
        own_bytes = 0 if self.offloads else touched_numel * self.item_bytes
        self._own, self._added = (self.labelled(own_bytes, "gradient", "(gradient partition)") for _ in range(2))
        self._reduces_in_update = self.settings.stage == 1 and (not self.settings.overlaps or self.mesh.pipeline > 1)
        if self.workload.optimizer == "none":
            return
        self.standing(4 * self._numel, "optimizer", "(master weights)", "pinned" if self.offloads else "gpu")
        if self.offloads:
            accumulates = self.settings.stage == 2 and self.workload.accumulate > 1
            self.standing(4 * self._numel, "gradient", "(fp32 gradients)", "pinned")
            self.standing(self._numel * self.item_bytes, "weight", "(updated weights)", "pinned")
            self.standing(self._numel * self.item_bytes * accumulates, "gradient", "(gradient partition)", "pinned")
            for device in ("gpu", "pinned"):
                self.standing(largest * self.item_bytes, "temporary", "(offload buffer)", device)

    def _partition(self) -> tuple[int, int]:
        """Return the elements of a rank's part, and of the whole tensors that reach into the fullest rank's."""
        numel = touched_numel = 0
        for holders in self.bytes_by_holders(self.trained):
            sizes = [p.spec.numel for p in self.trained if holders_of(p, self.mesh) == holders and p.spec.numel]
            part, start = ceil_div(sum(sizes), holders.sharding.ranks), 0
            by_rank: Counter[int] = Counter()
            for size in sizes:
                by_rank.update(dict.fromkeys((start // part, (start + size - 1) // part), size))
                start += size
            numel += part
            touched_numel += part if self.is_outline else max(by_rank.values(), default=0)
        return numel, touched_numel

    def micro_batch(self, *, is_first: bool, is_last: bool) -> list[Op]:
        if not self.ready:
            return self.trace.ops
        end = Op(LIFETIME, "backward")
        if self.settings.stage == 2:
            flush = partial(self._flush, is_first=is_first, is_last=is_last, opened=[])
            ops = [*self.reducing_in_backward(self.trace.ops, flush, self._buckets), freeing(end, *self._buckets)]
            summed = end.beside(adding_kernel(self.edit.storages[self._own].nbytes), frees=(self._added,))
            return ops if is_first else [*ops, summed]
        ops, opening = (self.trace.ops, self._buckets) if is_first else (self.accumulating, ())
        if is_last and not self._reduces_in_update:
            flush = partial(self._flush, is_first=True, is_last=True, opened=[])
            return [*self.reducing_in_backward(ops, flush, opening), freeing(end, *self._buckets)]
        first = min(index for index, _ in self.ready.values())
        return followed_by(ops, {first: [ops[first].beside(LIFETIME, allocates=opening)]}) if opening else ops

    def _flush(
        self, place: Op, bucket: list[Parameter], *, is_first: bool, is_last: bool, opened: list[int]
    ) -> list[Op]:
        """Return the ops that sum a bucket on all ranks, after which each keeps its own part."""
        nbytes, ops = sum(parameter.spec.nbytes for parameter in bucket), list[Op]()
        overlaps = self.settings.overlaps and place.phase != "optimizer"
        for holders, size in self.bytes_by_holders(bucket).items():
            if holders.everyone.ranks > 1:
                # The slices that belong to different ranks are copied into one tensor for the all-reduce.
                flat = self.scratch(0 if self.is_outline else size, "(reduce bucket)", beside_backward=True)
                reduce = place.beside(collective("all_reduce", size, holders.everyone), frees=flat)
                if overlaps:
                    reduce.stream, reduce.writes = "communication", (self.reduced,)
                ops += [place.beside(copying(size), reads=(self.reduced,), allocates=flat), reduce]
        kept = () if opened else (self._own if is_first else self._added,)  # the rank that has the last layers is first
        opened += kept
        own_bytes = sum(self.own_numel(parameter) * parameter.spec.item_bytes for parameter in bucket)
        ops += [place.beside(copying(nbytes)), place.beside(copying(own_bytes), allocates=kept)]
        if self.offloads:
            ops += self._offloading(place, bucket, is_first=is_first, is_last=is_last)
        return ops

    def _offloading(self, place: Op, bucket: list[Parameter], *, is_first: bool, is_last: bool) -> list[Op]:
        """Return the copies of a rank's gradients. Their sum so far waits on the host, and the last goes in fp32."""
        ranks = self.mesh.holders().sharding.ranks
        # A bucket belongs to one rank, for which the others wait. Meanwhile it has a link that two share to itself.
        numel = sum(p.spec.numel for p in bucket) // (ranks if self.habits.round_robin_gradients else min(ranks, 2))
        overlaps, written = self.settings.overlaps and place.phase != "optimizer", (self.reduced,)
        ops = [] if is_first else [copied(place, "to_gpu", numel * self.item_bytes, overlaps=overlaps, writes=written)]
        item_bytes = 4 * is_last + (0 if is_first and is_last else self.item_bytes)
        if is_last:  # its norm is taken of a copy in fp64
            largest = min(max(p.spec.numel for p in unmerged(self.stored, bucket)), self._numel)
            wide = self.scratch(8 * largest, "(gradient norm)", beside_backward=True)
            ops.append(place.beside(LIFETIME, allocates=wide, frees=wide))
        return [*ops, copied(place, "to_host", numel * item_bytes, overlaps=overlaps, reads=written, writes=written)]

    def update(self) -> Update:
        if not self.ready:
            return Update((), [])
        ops: list[Op] = []
        if self._reduces_in_update:
            flush = partial(self._flush, is_first=True, is_last=True, opened=[])
            by_weight, closing = self.bucketed(flush, lambda _: STEP, STEP)
            ops = [*(op for own in by_weight.values() for op in own), *closing, freeing(STEP, *self._buckets)]
        if self.workload.optimizer == "none":
            return Update((), [*ops, freeing(STEP, self._own)])
        # Trainer's second parameter group, of norms and biases, keeps the gradients alive until the first is updated.
        update = self.flat_update(self.trained, self._numel, consumed=(self._own,))
        if self.offloads:
            back = copied(STEP, "to_gpu", self._numel * self.item_bytes, overlaps=False, frees=(self._own,))
            ops += [*update.ops, back]
        else:
            ops += self.norm_ops(self._numel, self._largest_piece) + update.ops
        for holders, size in self.bytes_by_holders(self.trained).items():
            if holders.sharding.ranks > 1:
                ops.append(STEP.beside(collective("all_gather", size, holders.sharding)))
        return update._replace(ops=ops)
