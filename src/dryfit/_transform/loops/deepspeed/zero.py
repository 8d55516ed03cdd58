"""What ZeRO's stages share: gradients go through a bucket, and the optimizer updates flat fp32 partitions."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache

from dryfit._ir.experts import holders_of
from dryfit._ir.outlines import is_outline
from dryfit._ir.trace import LIFETIME, Op, Parameter, TensorSpec
from dryfit._transform.editing import ceil_div, copy_kernel, gradients_of
from dryfit._transform.loop_ops import followed_by, freeing
from dryfit._transform.loops.deepspeed.settings import Settings
from dryfit._transform.loops.loop import Loop
from dryfit._transform.loops.torch_loop import check_offloaded_weights
from dryfit._transform.matrix_optimizers import SYNC, sweep_kernel
from dryfit._transform.offload import on_cpu
from dryfit._transform.optimizer import STEP, Update, Updated, as_updated, optimizer_notes, update_of
from dryfit._workload.mesh import Holders

Flush = Callable[[Op, list[Parameter]], list[Op]]  # given a place, and the whole parameters in the bucket
_REDUCE_STREAM = 2
_CPU_ADAMS = ("adam", "adamw", "adamw-fused", "none")
copying = lru_cache(maxsize=2**14)(copy_kernel)


class ZeroLoop(Loop):
    """In an outline, whose gradients are merged, all go into one bucket and are freed at once."""

    program = "DeepSpeed"

    @cached_property
    def settings(self) -> Settings:
        return Settings.of(self.stored, self.mesh)

    def set_up(self) -> None:
        check_offloaded_weights(self)
        self.warn_of_keep_grads()
        self.offloads = "optimizer" in self.workload.offload
        self.is_outline = is_outline(self.trace)
        named = {parameter.name: parameter for parameter in self.stored.parameters}
        self.whole = {parameter.storage: named[parameter.name] for parameter in self.trained}
        self.item_bytes = max((parameter.spec.item_bytes for parameter in self.trained), default=0)
        self.is_contiguous = self.habits.contiguous_gradients or (self.offloads and self.settings.stage < 3)
        self.bucket_bytes = self.settings.bucket * self.item_bytes if self.is_contiguous else 0
        self.assumptions += self._described()
        if self.offloads and self.workload.optimizer not in _CPU_ADAMS:
            self.warnings.append(
                f"--optimizer {self.workload.optimizer} was ignored: with --offload optimizer, DeepSpeed runs its "
                "own Adam on the CPU, in fp32"
            )
        self.allocate()

    @abstractmethod
    def allocate(self) -> None:
        """Make this stage's standing storages."""

    def own_numel(self, parameter: Parameter) -> int:
        """Return a rank's share of a whole parameter's elements."""
        return ceil_div(parameter.spec.numel, holders_of(parameter, self.mesh).sharding.ranks)

    def bytes_by_holders(self, parameters: list[Parameter]) -> Counter[Holders]:
        sizes: Counter[Holders] = Counter()
        for parameter in parameters:
            sizes[holders_of(parameter, self.mesh)] += parameter.spec.nbytes
        return sizes

    def bucketed(self, flush: Flush, place_of: Callable[[int], Op], end: Op) -> tuple[dict[int, list[Op]], list[Op]]:
        """Return the ops that take each weight's gradient into the bucket, and those of the last flush."""
        capacity = math.inf if self.is_outline else self.settings.bucket
        last_weight = {gradient: weight for weight, (_, gradient) in self.ready.items()}
        ops: dict[int, list[Op]] = {}
        bucket, waiting, elements = list[Parameter](), list[int](), 0
        for weight, (_, gradient) in self.ready.items():
            parameter, place, own = self.whole[weight], place_of(weight), ops.setdefault(weight, [])
            if bucket and elements + parameter.spec.numel > capacity:
                own += [*flush(place, bucket), freeing(place, *waiting)]
                bucket, waiting, elements = [], [], 0
            bucket.append(parameter)
            elements += parameter.spec.numel
            frees = (gradient,) if last_weight[gradient] == weight else ()
            if self.is_outline:
                own.append(freeing(place, *frees))
            elif self.is_contiguous and elements <= capacity:
                own.append(place.beside(copying(parameter.spec.nbytes), frees=frees))
            else:
                waiting += frees
        return ops, [*flush(end, bucket), freeing(end, *waiting)] if bucket else []

    def reducing_in_backward(self, ops: list[Op], flush: Flush, opening: tuple[int, ...] = ()) -> list[Op]:
        """Return a pass that reduces its gradients as they come. `opening` is allocated with the first."""
        delay = ops is not self.trace.ops  # a pass that accumulates adds each gradient to the old one first
        places = {weight: index + delay for weight, (index, _) in gradients_of(ops).items()}
        end = Op(LIFETIME, "backward")
        by_weight, closing = self.bucketed(flush, lambda weight: ops[places[weight]], end)
        added = {places[weight]: own for weight, own in by_weight.items()}
        if opening and added:
            added[min(added)].insert(0, ops[min(added)].beside(LIFETIME, allocates=opening))
        return [*followed_by(ops, added), *closing, end.beside(LIFETIME, reads=(self.reduced,))]

    @cached_property
    def reduced(self) -> int:
        """An empty storage that the reductions write, so that reading it waits for them."""
        return self.standing(0, "temporary", "(reductions)")

    def scratch(self, nbytes: int, name: str, *, beside_backward: bool = False) -> tuple[int]:
        stream = _REDUCE_STREAM if beside_backward and self.settings.overlaps else 0
        return (self.labelled(nbytes, "temporary", name, stream=stream),)

    def norm_ops(self, numel: int, largest_numel: int) -> list[Op]:
        """Return the check for overflow and the gradients' norm, which copies one tensor at a time to fp64."""
        wide, count = self.scratch(8 * largest_numel, "(gradient norm)"), len(self.trained)
        nbytes = numel * (self.item_bytes + 16 + 2 * self.item_bytes * self.workload.dtypes.scales_loss)
        return [
            STEP.beside(sweep_kernel("optimizer_clip", nbytes, count, 2), allocates=wide, frees=wide),
            STEP.beside(SYNC),
        ]

    def flat_update(self, parameters: list[Parameter], numel: int, consumed: tuple[int, ...] = ()) -> Update:
        """Return the update of one flat partition, from its gradients to its new weights on the optimizer's device.

        `consumed` is freed once the optimizer has run.
        """
        workload = self.workload
        tensors = [Updated("(flat partition)", TensorSpec.dense((numel,), "float32"), ((numel,),), numel)]
        if self.offloads:  # scaling 8, and the cast to the model's dtype
            update = update_of(self.edit, tensors, workload.replace(optimizer="adamw-fused"), cpu_code="fused")
            return update._replace(ops=[*update.ops, on_cpu(STEP, numel * (12 + self.item_bytes), "fused")])
        if self.workload.optimizer == "muon" and self.is_outline:  # the momentum, and a part of the work
            workload = workload.replace(optimizer="sgd-momentum")
        elif self.workload.optimizer == "muon":  # DeepSpeed's own sees the matrices, which the ranks take in turn
            parts = (TensorSpec.dense((self.own_numel(parameter),), "float32") for parameter in parameters)
            whole = as_updated(self.stored, parameters)
            tensors = [tensor._replace(spec=part) for tensor, part in zip(whole, parts, strict=True)]
        self.assumptions += [note for note in self._notes(tensors) if note not in self.assumptions]
        update = update_of(self.edit, tensors, workload, turns=self.mesh.holders().sharding.ranks)
        narrow = self.scratch(numel * self.item_bytes * (len(parameters) > 1 and self.item_bytes < 4), "(gradients)")
        wide = (self.labelled(4 * numel, "gradient", "(fp32 gradients)"),)
        cast = sweep_kernel("optimizer_cast", numel * (self.item_bytes + 4), 1, 1)
        return update._replace(
            ops=[
                STEP.beside(copying(numel * self.item_bytes), allocates=narrow),
                STEP.beside(cast, allocates=wide, frees=narrow),
                STEP.beside(sweep_kernel("optimizer_clip", 8 * numel, 1, 1)),
                *update.ops,
                STEP.beside(cast, frees=wide + consumed),
            ]
        )

    def _notes(self, tensors: list[Updated]) -> Iterator[str]:
        if self.workload.optimizer == "adafactor":
            yield "DeepSpeed gives Adafactor flat partitions, so it keeps a whole variance"
        elif self.workload.optimizer == "paged-adamw-8bit":
            yield "The paged state is counted as on the GPU, though PyTorch's counters miss it"
        else:
            yield from optimizer_notes(tensors, self.workload)

    def _described(self) -> Iterator[str]:
        stage, overlaps, bucket, *_ = self.settings
        weights = "fp32 weights under its torch_autocast" if self.workload.dtypes.autocasts else "fp32 weights"
        weights = "16-bit weights and fp32 master weights" if self.workload.dtypes.has_master_copy else weights
        yield (
            f"DeepSpeed runs ZeRO-{stage} with {weights}, reduce_bucket_size={bucket:,} and "
            f"overlap_comm={str(overlaps).lower()}"
        )
