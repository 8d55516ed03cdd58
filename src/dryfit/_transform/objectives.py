"""The loops of DPO and GRPO: the usual loop around the policy's pass, with the passes that need no gradient added.

A trace holds all of these passes, on one set of weights, so that the rewrites within layers treat them alike. Here they
are taken out, sharded as they really are, and put where they run. A second model gets its own weights only now.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from dryfit._ir.collectives import collective
from dryfit._ir.program import Part, Program
from dryfit._ir.trace import GENERATION_PHASES, LIFETIME, ROLLOUT_PHASES, Kernel, Label, Op, Storage, Trace
from dryfit._transform.editing import Edit, renamed
from dryfit._transform.fsdp.gathered_pass import gathered_pass
from dryfit._transform.fusion import fuse
from dryfit._transform.generation import as_generated, with_vllm_weights
from dryfit._transform.loops.deepspeed.gathering import Gathering
from dryfit._transform.loops.deepspeed.settings import Settings
from dryfit._transform.reference_model import as_loaded, as_one_unit, with_buffer_kept, with_tied_weights_kept
from dryfit._workload.habits.fsdp import FsdpHabits
from dryfit._workload.habits.objective import ObjectiveHabits
from dryfit._workload.mesh import mesh_of
from dryfit._workload.objectives import reference_of, rollout_of

LoopOf = Callable[[Trace, bool], Program]  # given a pass, and whether to fuse it

_REFERENCE_PLACE = Kernel("dryfit.reference", trait="marker")  # where a second model runs


def objective_loop(trace: Trace, loop: LoopOf, *, fusing: bool) -> Program:
    """Return one rank's loop under DPO or GRPO. `loop` makes that of a model with one pass."""
    reference = reference_of(trace.workload, has_adapters=trace.has_adapters)
    is_grpo = trace.workload.objective == "grpo"
    apart = ROLLOUT_PHASES if is_grpo else ("reference",) if reference == "model" else ()
    own = [op for op in trace.ops if op.phase not in apart]
    if apart and not is_grpo:
        place = next(index for index, op in enumerate(trace.ops) if op.phase in apart)
        own.insert(place, Op(_REFERENCE_PLACE, "forward"))
    program = loop(replace(with_vllm_weights(trace), ops=own), fusing)
    added = _AddedPasses(trace, program, fusing=fusing)

    scoring, ops = (
        [op for op in trace.ops if op.phase == phase and phase in apart] for phase in ("scoring", "reference")
    )
    if reference == "model":
        ops = added.on_second_model(ops)
        if is_grpo and ops:  # meanwhile FSDP still holds the policy's units that only backward frees
            ops = _with_reference(added.rollout([*scoring, Op(_REFERENCE_PLACE, "reference")]), ops)
    else:
        ops = added.rollout(scoring + ops)
    if reference == "adapters":
        added.copy_adapters()
    start = added.precomputing()

    def completed(parts: list[Part]) -> list[Part]:
        if is_grpo:
            return _with_rollout(parts, ops, trace)
        return [part._replace(ops=_with_reference(part.ops, ops)) for part in parts]

    whole = replace(
        program.trace,
        ops=ops + program.trace.ops if is_grpo else _with_reference(program.trace.ops, ops),
        storages=added.edit.storages,
        labels=added.edit.labels,
        resident=tuple(added.resident),
        warnings=(*program.trace.warnings, *_warnings(trace)),
    ).assuming(*added.assumptions)
    first_step = [*start, *completed(program.first_step)]
    return replace(program, trace=whole, first_step=first_step, later_step=completed(program.later_step))


def _with_reference(ops: list[Op], reference: list[Op]) -> list[Op]:
    place = next((index for index, op in enumerate(ops) if op.kernel is _REFERENCE_PLACE), None)
    return ops if place is None else ops[:place] + reference + ops[place + 1 :]


def _with_rollout(parts: list[Part], ops: list[Op], trace: Trace) -> list[Part]:
    """Put the rollout before a step's first micro-batch, or after it if some rollout runs while gradients exist.

    `Trace.repeats` gives each micro-batch its share of these ops, so the part repeats once for each.
    """
    if not ops:
        return parts
    rollout = rollout_of(trace.workload)
    first = next(index for index, part in enumerate(parts) if any(op.phase == "backward" for op in part.ops))
    place = first + 1 if rollout.meets_gradients else first
    return [*parts[:place], Part(ops, rollout.accumulate), *parts[place:]]


def _warnings(trace: Trace) -> Iterator[str]:
    workload, group = trace.workload, ObjectiveHabits.of(trace.workload).generations
    if workload.objective == "grpo":
        completions = workload.micro_batch * rollout_of(workload).micro_batches * mesh_of(workload).replicas
        if completions % group:
            yield (
                f"TRL will refuse this batch: all GPUs together generate {completions} at a time, and that must be a "
                f"multiple of the {group} completions for each prompt (--habit generations)"
            )


class _AddedPasses:
    """Rewrites passes without gradients, and enters their storages in the table of the policy's program."""

    def __init__(self, trace: Trace, program: Program, *, fusing: bool) -> None:
        self.edit, self.resident = Edit(program.trace), list(program.trace.resident)
        self.assumptions: list[str] = []
        self._trace, self._policy, self._mesh = trace, program.trace, program.mesh
        self._is_fused = fusing and trace.workload.compile
        whole = set(self.resident)
        self._gathered_weights = tuple({p.storage: None for p in trace.parameters if p.storage not in whole})

    def rollout(self, scoring: list[Op]) -> list[Op]:
        """Return the generation, if there is one, and after it the passes that score with the policy's weights."""
        ops = as_generated(self._trace, [op for op in self._trace.ops if op.phase in GENERATION_PHASES])
        if not ops or ObjectiveHabits.of(self._trace.workload).vllm != "off":
            ops += self._sharing_weights(scoring)
        elif self._mesh.sharding == "zero3":
            ops = self._all_gathered(ops) + self._sharing_weights(scoring)
        else:
            ops = self._sharing_weights(ops + scoring)
            if self._gathered_weights and not self._trace.workload.keep_gathered:
                self.assumptions.append("FSDP gathers each block again for every token that is generated")
        generated = sum(op.phase in GENERATION_PHASES for op in ops)
        return ops[:generated] + self._fused(ops[generated:])

    def on_second_model(self, ops: list[Op]) -> list[Op]:
        """Return a pass of a frozen copy of the model, whose weights become resident."""
        frozen = as_loaded(replace(self._trace, ops=ops or [Op(LIFETIME, "reference")]))
        if self._is_one_unit():
            frozen = as_one_unit(with_tied_weights_kept(frozen) if self._mesh.gpus > 1 else frozen)
            self.assumptions.append("TRL gives FSDP2 the reference model as one unit, which each GPU gathers whole")
            frozen = with_buffer_kept(self._sharded(frozen))
        else:
            frozen = self._sharded(frozen)
        names = self._entered(frozen, [parameter.storage for parameter in self._trace.parameters])
        for old, new in names.items():
            if frozen.storages[old].role == "weight":
                self.edit.storages[new] = frozen.storages[old]._replace(role="reference")
        for name, spec, storage in frozen.parameters:
            self.edit.labels[names[storage]] = Label(name, spec)
        self.resident += (names[storage] for storage in frozen.resident if storage in names)
        return self._fused([renamed(op, names) for op in frozen.ops]) if ops else []

    def precomputing(self) -> list[Part]:
        """Return what must fit before the first step: under FSDP2, TRL precomputes with a second model, as one unit."""
        is_precomputed = ObjectiveHabits.of(self._trace.workload).reference == "precomputed"
        if not (is_precomputed and self._is_one_unit()) or self._trace.has_adapters:
            return []
        count, place = len(self.resident), Op(LIFETIME, "reference")
        ops = self.on_second_model([place])
        loaded, self.resident = tuple(self.resident[count:]), self.resident[:count]
        return [Part([place.beside(LIFETIME, allocates=loaded), *ops, place.beside(LIFETIME, frees=loaded)])]

    def copy_adapters(self) -> None:
        for name, spec, storage in self._policy.parameters:
            if spec.requires_grad:
                self.resident.append(len(self.edit.storages))
                self.edit.labels[self.resident[-1]] = Label(name, spec)
                self.edit.storages.append(self.edit.storages[storage]._replace(role="reference"))

    def _is_one_unit(self) -> bool:
        """TRL calls fully_shard on the reference's root alone. LLaMA-Factory wraps each of its blocks."""
        workload = self._trace.workload
        is_fsdp2 = self._mesh.sharding == "fsdp" and FsdpHabits.of(workload).fsdp_version == 2
        return is_fsdp2 and workload.trainer != "llamafactory"

    def _sharded(self, trace: Trace) -> Trace:
        if self._mesh.sharding == "fsdp":
            inferring = trace.workload.model_copy(update={"mode": "infer"})
            return gathered_pass(replace(trace, workload=inferring), self._mesh).trace
        if self._mesh.sharding != "zero3":
            return trace
        gathering = Gathering(trace, self._mesh, Settings.of(self._trace, self._mesh))
        sharded = gathering.trace()
        on_host = Storage(gathering.offloaded_bytes, "weight", device="pinned")
        return replace(
            sharded, storages=[*sharded.storages, on_host], resident=(*sharded.resident, len(sharded.storages))
        )

    def _sharing_weights(self, ops: list[Op]) -> list[Op]:
        """Return a pass that reads the policy's own weights, and gathers them if they are not whole."""
        if not self._gathered_weights or all(op.kernel is _REFERENCE_PLACE for op in ops):
            return ops
        added = self._sharded(replace(self._trace, ops=ops))
        names = self._entered(added, [])
        names |= {
            own.storage: policy.storage for own, policy in zip(added.parameters, self._policy.parameters, strict=True)
        }
        return [renamed(op, names) for op in added.ops]

    def _entered(self, added: Trace, copied: list[int]) -> dict[int, int]:
        """Enter the storages that rewrites made for this pass, and copies of some others. Return their new numbers."""
        numbers = [*dict.fromkeys(copied), *range(len(self._trace.storages), len(added.storages))]
        names = {old: new for new, old in enumerate(numbers, len(self.edit.storages))}
        self.edit.storages += (added.storages[old] for old in numbers)
        self.edit.labels |= {names[old]: label for old, label in added.labels.items() if old in names}
        return names

    def _all_gathered(self, ops: list[Op]) -> list[Op]:
        """Under ZeRO-3, TRL gathers all the weights once, and generates without DeepSpeed's hooks."""
        weights, group = self._gathered_weights, self._mesh.sharding_group
        nbytes = sum(self.edit.storages[weight].nbytes for weight in weights)
        gather = collective("all_gather", nbytes, group) if group.ranks > 1 else LIFETIME
        self.assumptions.append("Under ZeRO-3 each GPU gathers the whole model to generate, as TRL does by default")
        return [Op(gather, "prefill", allocates=weights), *ops, Op(LIFETIME, ops[-1].phase, frees=weights)]

    def _fused(self, ops: list[Op]) -> list[Op]:
        return fuse(replace(self._policy, ops=ops, storages=self.edit.storages)).ops if self._is_fused else ops
