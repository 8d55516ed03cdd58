"""nanotron's loop. It lays out its state as Megatron does, and makes more copies on the way.

Read in nanotron 0.4: optim/gradient_accumulator.py, optim/zero.py, distributed.py and trainer.py.
"""

from functools import cached_property

from dryfit._ir.trace import Op
from dryfit._transform.editing import ceil_div, copy_kernel
from dryfit._transform.loop_ops import adding_kernel
from dryfit._transform.loops.megatron import MegatronLoop
from dryfit._transform.optimizer import STEP, Update


class NanotronLoop(MegatronLoop):
    def set_up(self) -> None:
        super().set_up()
        self._trained_bytes = sum(parameter.spec.nbytes for parameter in self.trained)
        sharding, replicas, _ = self.mesh.holders()
        if replicas.ranks > 1 and sharding.ranks == 1:  # it wraps the model in torch's DDP unless ZeRO-1 is on
            self.standing(self._trained_bytes, "gradient", "(DDP's buckets)")
        self.assumptions.append("nanotron holds each micro-batch's 16-bit gradients until its backward is over")

    def micro_batch(self, *, is_first: bool, is_last: bool) -> list[Op]:
        return self._adding_at_the_end

    @cached_property
    def _adding_at_the_end(self) -> list[Op]:
        last, storages = self.trace.ops[-1], self.edit.storages
        additions = (last.beside(adding_kernel(2 * storages[own].nbytes), frees=(own,)) for own in self.gradients)
        return [*self.trace.ops, *additions]

    def update(self) -> Update:
        update, ranks = super().update(), self.mesh.holders().sharding.ranks
        if ranks == 1 or not update.ops:
            return update
        # Its own share is flattened, and so is each rank's. torch then gathers a list through one more flat buffer.
        share_bytes = ceil_div(self._trained_bytes, ranks)
        sizes = (*[share_bytes] * (1 + ranks), ranks * share_bytes)
        flat = tuple(self.labelled(nbytes, "temporary", "(gathered weights)") for nbytes in sizes)
        return update._replace(ops=[*update.ops, STEP.beside(copy_kernel(sum(sizes)), allocates=flat, frees=flat)])
