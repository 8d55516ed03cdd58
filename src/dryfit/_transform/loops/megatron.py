"""Megatron's loop: one standing buffer for all gradients, fp32 master weights, and the distributed optimizer.

Read in megatron-core 0.21: distributed/param_and_grad_buffer.py, optimizer/distrib_optimizer.py and
tensor_parallel/layers.py.
"""

import math
import re
from collections import Counter
from functools import cached_property

from dryfit._ir.collectives import collective
from dryfit._ir.experts import holders_of
from dryfit._ir.kinds import kind_of
from dryfit._ir.outlines import is_outline
from dryfit._ir.trace import LIFETIME, Kernel, Op, Parameter, TensorSpec
from dryfit._transform.editing import ceil_div, renamed
from dryfit._transform.loop_ops import adding_kernel, followed_by
from dryfit._transform.loops.loop import Loop
from dryfit._transform.loops.master_weights import with_master_weights
from dryfit._transform.loops.torch_loop import check_offloaded_weights
from dryfit._transform.optimizer import STEP, Update, as_updated
from dryfit._workload.habits.splitting import SplittingHabits
from dryfit._workload.mesh import Holders

_LEAST_BUCKET_ELEMENTS, _BUCKET_ELEMENTS_PER_RANK = 40_000_000, 1_000_000

_NOT_NANOTRON = "This is Megatron-LM. nanotron needs about a third more memory (--habit megatron_variant=nanotron)"


class MegatronLoop(Loop):
    program = "Megatron"

    def set_up(self) -> None:
        check_offloaded_weights(self)
        self.warn_of_keep_grads()
        dtypes = self.workload.dtypes
        # bf16 gradients are summed in fp32. Those of fp16 keep their dtype until the step.
        self._is_wide = dtypes.has_master_copy and dtypes.parameter == "bfloat16"
        self._holders = {parameter.storage: holders_of(parameter, self.mesh) for parameter in self.trained}
        self._sizes: Counter[Holders] = Counter()
        for parameter in self.trained:
            self._sizes[self._holders[parameter.storage]] += self._gradient_bytes(parameter)
        self._buffers = {key: self.standing(size, "gradient", "(gradient buffer)") for key, size in self._sizes.items()}
        self._fused = self._fused_gradients() if self.habits.gradient_accumulation_fusion else {}
        # Autograd must get some gradient from a fused layer, so Transformer Engine keeps a dummy one of each shape.
        kinds = {(re.sub(r"\d+", "", p.name), p.spec.shape[-2:]): p for p in self._fused.values()}
        for (_, shape), parameter in kinds.items():
            self.standing(math.prod(shape) * parameter.spec.item_bytes, "temporary", "(placeholder gradient)")
        self._overlaps = self.habits.overlap_grad_reduce and self.mesh.pipeline == 1
        self.assumptions.append(self._described())
        if SplittingHabits.of(self.workload).megatron_variant != "nanotron":
            self.assumptions.append(_NOT_NANOTRON)

    def _gradient_bytes(self, parameter: Parameter) -> int:
        return 4 * parameter.spec.numel if self._is_wide else parameter.spec.nbytes

    def _fused_gradients(self) -> dict[int, Parameter]:
        """Return the gradients that a matrix product makes, with the weight of each."""
        weights = {self.ready[p.storage][1]: p for p in self.trained if len(p.spec.shape) > 1}
        return {
            storage: weights[storage]
            for op in self.trace.ops
            for storage in op.allocates
            if storage in weights and kind_of(op.kernel) == "matmul"
        }

    def micro_batch(self, *, is_first: bool, is_last: bool) -> list[Op]:
        if not (is_last and self._overlaps):
            return self._pass[0]
        ops, ends = self._pass
        reductions: dict[int, list[Op]] = {}
        filled: Counter[Holders] = Counter()
        order = sorted(self.trained, key=lambda parameter: ends[parameter.storage])
        last = {self._holders[parameter.storage]: parameter for parameter in order}
        for parameter in order:
            holders, end = self._holders[parameter.storage], ends[parameter.storage]
            filled[holders] += self._gradient_bytes(parameter)
            elements = max(_LEAST_BUCKET_ELEMENTS, _BUCKET_ELEMENTS_PER_RANK * holders.everyone.ranks)
            if filled[holders] >= elements * (4 if self._is_wide else 2) or parameter is last[holders]:
                reductions.setdefault(end, []).extend(
                    ops[end].beside(kernel, writes=(self._buffers[holders],), stream="communication")
                    for kernel in _reducing(holders, filled.pop(holders))
                )
        return [*followed_by(ops, reductions), Op(LIFETIME, "backward", reads=tuple(self._buffers.values()))]

    @cached_property
    def _pass(self) -> tuple[list[Op], dict[int, int]]:
        """Every micro-batch's ops, and the one after which the buffer has each weight's gradient."""
        names = {gradient: self._buffers[self._holders[p.storage]] for gradient, p in self._fused.items()}
        weights = {self.ready[parameter.storage][0]: parameter for parameter in self.trained}
        last_ready = {gradient: index for index, gradient in self.ready.values()}
        ops, ends = list[Op](), dict[int, int]()
        for index, op in enumerate(self.trace.ops):
            if (moved := renamed(op, names)) is not op:
                moved.allocates = tuple(storage for storage in op.allocates if storage not in names)
            ops.append(moved)
            if parameter := weights.get(index):
                gradient = self.ready[parameter.storage][1]
                if gradient not in names:
                    frees = (gradient,) if last_ready[gradient] == index else ()
                    # An outline has no products to tell which sums are fused, and so leaves them all out.
                    add = LIFETIME if is_outline(self.trace) else adding_kernel(self._gradient_bytes(parameter))
                    ops.append(op.beside(add, frees=frees))
                ends[parameter.storage] = len(ops) - 1
        return ops, ends

    def zero_grad(self) -> list[Op]:
        return [Op(Kernel("aten.zero_", outputs=(TensorSpec.flat(self._sizes.total()),)), "forward")]

    def update(self) -> Update:
        tensors, gathered = as_updated(self.stored, self.trained), Counter[Holders]()
        for number, parameter in enumerate(self.trained):
            holders = self._holders[parameter.storage]
            if (ranks := holders.sharding.ranks) > 1:  # ranks cut the buffer evenly, wherever its tensors end
                part = TensorSpec.dense((ceil_div(parameter.spec.numel, ranks),), parameter.spec.dtype)
                tensors[number] = tensors[number]._replace(spec=part)
                gathered[holders] += parameter.spec.nbytes
        update = with_master_weights(self, tensors, has_wide_gradients=self._is_wide)
        sizes = {} if self._overlaps else self._sizes
        before = [STEP.beside(kernel) for holders, size in sizes.items() for kernel in _reducing(holders, size)]
        after = [STEP.beside(collective("all_gather", size, holders.sharding)) for holders, size in gathered.items()]
        return update._replace(ops=before + update.ops + (after if update.ops else []))

    def _described(self) -> str:
        dtype = "fp32 " if self._is_wide else ""
        when = "during" if self._overlaps else "after"
        note = f"Megatron keeps one {dtype}buffer for all gradients"
        if self.mesh.holders().everyone.ranks > 1:
            note += f", and reduces it {when} the last backward"
        if (ranks := self.mesh.holders().sharding.ranks) > 1:
            note += f". Its distributed optimizer shares out the state among {ranks} ranks"
        return note


def _reducing(holders: Holders, nbytes: int) -> list[Kernel]:
    """Return the collectives that sum so many bytes of gradients, for the ranks that update them."""
    sharding, replicas, _ = holders
    scatter = [collective("reduce_scatter", nbytes, sharding)] if sharding.ranks > 1 else []
    across = [collective("all_reduce", nbytes // sharding.ranks, replicas)] if replicas.ranks > 1 else []
    return scatter + across
