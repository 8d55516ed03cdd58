"""The training loop under FSDP."""

from dataclasses import replace

from dryfit._ir.sharding_units import fsdp_units
from dryfit._ir.trace import GRADIENT_READY, LIFETIME, Op, Trace
from dryfit._transform.fsdp.first_cut import cutting_on_gpu
from dryfit._transform.fsdp.gathered_pass import UNIT_DONE, gathered_pass
from dryfit._transform.fsdp.reductions import Reductions
from dryfit._transform.loops.torch_loop import TorchLoop
from dryfit._transform.optimizer import STEP, Update
from dryfit._workload.habits.fsdp import exchanges_once_a_step


class FsdpLoop(TorchLoop):
    """Every micro-batch gathers the same weights. They differ in what becomes of their gradients."""

    def distributed(self) -> Trace:
        self._gathered = gathered_pass(self.stored, self.mesh)
        return self._gathered.trace

    def set_up(self) -> None:
        self._reductions = Reductions(self.edit, self._gathered.shards, self._gathered.trained_units)
        self.gradients = self._reductions.kept
        self._is_once_a_step = exchanges_once_a_step(self.workload, self.mesh)
        syncs_each = self._gathered.shards.habits.fsdp_sync_each_batch or self.mesh.pipeline > 1
        self._piles_up = self._is_once_a_step or (self.workload.accumulate > 1 and not syncs_each)
        self._passes: dict[tuple[bool, bool, bool], list[Op]] = {}

    def start(self) -> list[Op]:
        # Shards that stay on the GPU are placed in those blocks, which then leave little over.
        shards = self._gathered.shards
        if not shards.are_offloaded or self.mesh.pipeline > 1:
            return []
        return list(cutting_on_gpu(self.edit, shards, fsdp_units(self.stored)))

    def micro_batch(self, *, is_first: bool, is_last: bool) -> list[Op]:
        if not self._piles_up:
            return self._pass(syncs=True, is_piled=False, adds=not is_first)
        return self._pass(syncs=is_last and not self._is_once_a_step, is_piled=not is_first, adds=False)

    @property
    def keeps_gradients(self) -> bool:
        return self.workload.keep_grads and not self._piles_up

    def zero_grad(self) -> list[Op]:
        return [*super().zero_grad(), *self._gathered.step_start]

    def update(self) -> Update:
        update = super().update()
        if not self._is_once_a_step:
            return update
        reducing = self._reductions.reducing(is_piled=True, adds=False)
        ops = [op for unit in self._reductions.units for op in reducing.of_unit(unit, STEP)]
        return update._replace(ops=[*ops, *reducing.ending(STEP), *update.ops])

    def _pass(self, *, syncs: bool, is_piled: bool, adds: bool) -> list[Op]:
        """Return a micro-batch. With `is_piled` earlier ones left whole gradients, and with `adds` sharded ones."""
        if (key := (syncs, is_piled, adds)) not in self._passes:
            reductions, ops = self._reductions, list[Op]()
            units, reducing = iter(reductions.units), reductions.reducing(is_piled=is_piled, adds=adds)
            for op in self.accumulating if is_piled and reductions.piles_in_place else self.trace.ops:
                ops.append(replace(op, kernel=LIFETIME, reads=(), writes=()) if op.kernel is GRADIENT_READY else op)
                if op.kernel is UNIT_DONE:
                    unit = next(units)
                    ops += reductions.piling_up(unit, op, is_first=not is_piled) if is_piled or not syncs else ()
                    ops += reducing.of_unit(unit, op) if syncs else ()
            self._passes[key] = ops + reducing.ending(ops[-1])
        return self._passes[key]
