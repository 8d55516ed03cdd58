"""Rewrites a pass so that it gathers its weights from their shards, and marks where each unit's backward is over."""

from typing import NamedTuple

from dryfit._ir.sharding_units import LOADING_FACT, fsdp_units
from dryfit._ir.trace import GRADIENT_READY, Kernel, Op, Trace
from dryfit._transform.editing import Edit, gradients_of, renamed
from dryfit._transform.fsdp.gathers import Gathers
from dryfit._transform.fsdp.held_inputs import hold_inputs, may_hold_inputs
from dryfit._transform.fsdp.notes import assumptions_of, check_options, warnings_of
from dryfit._transform.fsdp.shards import Shard, Shards
from dryfit._transform.fsdp.visits import visits_of
from dryfit._workload.habits.fsdp import exchanges_once_a_step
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
        if shards.habits.fsdp_inside_checkpoints and may_hold_inputs(stored, shards):
            hold_inputs(edit, shards, visits)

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
        facts={**stored.facts, LOADING_FACT: _loading_bytes(stored, shards)},
        warnings=(*stored.warnings, *warnings_of(stored, shards)),
    )
    trace = trace.assuming(*assumptions_of(stored, units, shards))
    return GatheredPass(trace, shards, [unit for _, unit in by_end], step_start)


def _loading_bytes(stored: Trace, shards: Shards) -> int:
    if not (shards.habits.fsdp_loads_on_gpu and stored.workload.uses_bitsandbytes):
        return 0
    return sum(stored.storages[storage].nbytes for storage in stored.resident)
