"""ZeRO-3: each rank has a slice of every weight, of its gradient and of its state."""

from collections.abc import Iterator
from functools import partial

from dryfit._ir.collectives import collective
from dryfit._ir.offload import pinned_bytes
from dryfit._ir.outlines import unmerged
from dryfit._ir.trace import LIFETIME, Op, Parameter, Stream, Trace
from dryfit._transform.loop_ops import adding_kernel
from dryfit._transform.loops.deepspeed.gathering import Gathering
from dryfit._transform.loops.deepspeed.zero import ZeroLoop, copying
from dryfit._transform.offload import copied
from dryfit._transform.optimizer import STEP, Update
from dryfit._workload.deepspeed import offloads_state
from dryfit._workload.sharding_policy import MemoryDevice

_NORM_CHUNK_ELEMENTS = 250_000_000


class Stage3(ZeroLoop):
    def distributed(self) -> Trace:
        self._gathering = Gathering(self.stored, self.mesh, self.settings)
        return self._gathering.trace()

    def allocate(self) -> None:
        self._groups = list(self._sub_groups())
        sizes = [sum(map(self.own_numel, group)) for group in self._groups]
        device: MemoryDevice = "pinned" if self.offloads else "gpu"
        if offloaded_bytes := self._gathering.offloaded_bytes:  # the slices lie in one pinned block
            self.standing(pinned_bytes(offloaded_bytes) - offloaded_bytes, "temporary", "(pinned block)", "host")
        self.standing(self.bucket_bytes, "gradient", "(reduce bucket)")
        self.standing(sum(sizes) * self.item_bytes, "gradient", "(gradient partitions)", device)
        has_copy = self.item_bytes < 4 or offloads_state(self.workload)  # else the slices are their own masters
        for numel in sizes if self.workload.optimizer != "none" else ():
            self.standing(4 * numel * has_copy, "optimizer", "(master weights)", device)
            if self.offloads:
                self.standing(4 * numel, "gradient", "(fp32 gradients)", device)

    def _sub_groups(self) -> Iterator[list[Parameter]]:
        """Yield the whole parameters that are updated together. A group ends once it has reached its size."""
        group, numel = list[Parameter](), 0
        for parameter in unmerged(self.stored, self.whole.values()):
            group.append(parameter)
            numel += self.own_numel(parameter)
            if numel >= self.habits.sub_group_size:
                yield group
                group, numel = [], 0
        if group:
            yield group

    def micro_batch(self, *, is_first: bool, is_last: bool) -> list[Op]:
        return self.reducing_in_backward(self.trace.ops, partial(self._flush, is_last=is_last))

    def _flush(self, place: Op, bucket: list[Parameter], *, is_last: bool) -> list[Op]:
        """Return the ops that scatter a bucket's sum, and add each rank's slices to its partitions."""
        ops, overlaps = list[Op](), self.settings.overlaps
        nbytes, numel = sum(parameter.spec.nbytes for parameter in bucket), sum(map(self.own_numel, bucket))
        # The tensors' slices are put in the order of the ranks, in a copy.
        flat = self.scratch(nbytes * (len(bucket) > 1 and not self.is_outline), "(reduce bucket)", beside_backward=True)
        ops.append(place.beside(copying(nbytes), allocates=flat))
        for (sharding, replicas, _), size in self.bytes_by_holders(bucket).items():
            kernels = [collective("reduce_scatter", size, sharding)] if sharding.ranks > 1 else []
            kernels += [collective("all_reduce", size // sharding.ranks, replicas)] if replicas.ranks > 1 else []
            for kernel in kernels:
                stream: Stream = "communication" if overlaps else "compute"
                ops.append(place.beside(kernel, writes=(self.reduced,), stream=stream))
        if self.offloads:  # the sum so far comes to the GPU and goes back, and the last goes in fp32 too
            copy = partial(copied, place, overlaps=overlaps, reads=(self.reduced,), writes=(self.reduced,))
            ops += [copy("to_gpu", numel * self.item_bytes), copy("to_host", numel * (self.item_bytes + 4 * is_last))]
            if is_last:  # its norm is taken of a copy in fp64
                largest = max(map(self.own_numel, unmerged(self.stored, bucket)))
                wide_bytes = max(8 * min(largest, _NORM_CHUNK_ELEMENTS), 4 * largest) + self.item_bytes * largest
                wide = self.scratch(wide_bytes, "(gradient norm)", beside_backward=True)
                ops.append(place.beside(LIFETIME, allocates=wide, frees=wide))
        return [*ops, place.beside(adding_kernel(numel * self.item_bytes), frees=flat)]

    def update(self) -> Update:
        if self.workload.optimizer == "none" or not self._groups:
            return Update((), [])
        sizes = [self.own_numel(parameter) for group in self._groups for parameter in group]
        state, ops = list[int](), [] if self.offloads else self.norm_ops(sum(sizes), max(sizes))
        for group in self._groups:
            numel = sum(map(self.own_numel, group))
            update = self.flat_update(group, numel)
            state += update.state
            ops += update.ops
            if self.offloads != ("weights" in self.workload.offload):
                nbytes = numel * self.item_bytes
                ops.append(copied(STEP, "to_gpu" if self.offloads else "to_host", nbytes, overlaps=False))
        return Update(tuple(state), ops + self._gathering.refreshing(self.whole.values()))
