"""Rewrites a pass so that it gathers its weights from their shards, and marks where each unit's backward is over."""

import math
from typing import NamedTuple

from dryfit._ir.sharding_units import fsdp_units
from dryfit._ir.trace import BACKWARD_PHASES, GRADIENT_READY, ITEM_BYTES, LIFETIME, Kernel, Label, Op, Trace
from dryfit._transform.editing import Edit, gradients_of, renamed
from dryfit._transform.fsdp.gathers import Gathers
from dryfit._transform.fsdp.notes import assumptions_of, check_options, warnings_of
from dryfit._transform.fsdp.shards import Shard, Shards
from dryfit._transform.fsdp.visits import Visit, visits_of
from dryfit._workload.habits.fsdp import exchanges_once_a_step
from dryfit._workload.habits.passes import PassHabits
from dryfit._workload.mesh import Mesh

UNIT_DONE = Kernel("dryfit.unit_done", trait="marker")  # a unit has all its gradients


class TrainedUnit(NamedTuple):
    shards: list[Shard]  # of the weights that get a gradient
    gradients: tuple[int, ...]  # whole, as backward makes them


class GatheredPass(NamedTuple):
    """A pass whose parameters are shards. Its gradients are still whole."""

    trace: Trace
    shards: Shards
    trained_units: list[TrainedUnit]  # in the order of the pass's UNIT_DONE markers
    step_start: list[Op]  # the gathers, if they happen once a step and not in the pass


def gathered_pass(stored: Trace, mesh: Mesh) -> GatheredPass:
    check_options(stored.workload)
    edit, units, ready = Edit(stored), fsdp_units(stored), gradients_of(stored.ops)
    shards = Shards(edit, mesh, units)
    gathers, resident, visits, step_start = Gathers(edit, shards), shards.resident, [], []
    if exchanges_once_a_step(stored.workload, mesh):
        step_start, resident = gathers.all_at_once(), resident + gathers.all_weights
    else:
        visits = visits_of(stored, units, shards.by_unit)
        gathers.around(visits)
        if shards.is_first_version and stored.workload.checkpointing and PassHabits.of(stored.workload).reentrant:
            _hold_checkpoints(edit, shards, visits)

    freed_at, by_end = {visit.unit: visit.last for visit in visits if visit.gathers}, []
    for unit, held in sorted(shards.by_unit.items()):
        if trained := [shard for shard in held if shard.whole.storage in ready]:
            places, gradients = zip(*(ready[shard.whole.storage] for shard in trained), strict=True)
            by_end.append((max(*places, freed_at.get(unit, 0)), TrainedUnit(trained, tuple(dict.fromkeys(gradients)))))
    by_end.sort(key=lambda entry: entry[0])
    for end, _ in by_end:
        # FSDP1's gradients are joined by autograd, while the weights are still whole.
        done = edit.after[end]
        done.insert(
            sum(op.kernel is UNIT_DONE for op in done) if shards.is_first_version else len(done),
            stored.ops[end].beside(UNIT_DONE),
        )

    own = {shard.whole.storage: shard.own.storage for held in shards.by_unit.values() for shard in held}
    trace = edit.finish(
        (renamed(op, own) if op.kernel is GRADIENT_READY else op for op in stored.ops),
        parameters=shards.parameters,
        resident=resident,
        warnings=(*stored.warnings, *warnings_of(stored, shards)),
    )
    trace = trace.assuming(*assumptions_of(stored, units, shards))
    return GatheredPass(trace, shards, [unit for _, unit in by_end], step_start)


def _hold_checkpoints(edit: Edit, shards: Shards, visits: list[Visit]) -> None:
    """Keep the input of each block that has frozen weights, and its gradient, until backward ends.

    FSDP1 hooks the input to know when to free such weights. A reentrant checkpoint makes that input a leaf, which has
    its own gradient, and the hook holds it.
    """
    trace, held = edit.trace, list[int]()
    shapes = {call.module: call.input_shapes[0] for call in trace.calls if call.input_shapes}
    for unit, first, last, _ in visits:
        has_frozen = not all(shard.whole.spec.requires_grad for shard in shards.by_unit[unit])
        if has_frozen and trace.ops[first].phase in BACKWARD_PHASES and unit in shapes:
            nbytes = math.prod(shapes[unit]) * ITEM_BYTES[trace.workload.compute_dtype]
            pair = (edit.new_storage(nbytes, "activation"), edit.new_storage(nbytes, "activation"))
            edit.labels |= dict.fromkeys(pair, Label(trace.modules[unit].name))
            edit.after[last].append(trace.ops[last].beside(LIFETIME, allocates=pair))
            held += pair
    edit.after[len(trace.ops) - 1].append(trace.ops[-1].beside(LIFETIME, frees=tuple(held)))
