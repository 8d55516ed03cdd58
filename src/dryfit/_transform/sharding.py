"""FSDP as torch's fully_shard runs it, with a unit for each block, and ZeRO-2, which shards only the gradients."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby

from dryfit._ir.collectives import collective
from dryfit._ir.module_tree import ROOT, units_of_modules
from dryfit._ir.trace import BACKWARD_PHASES, GRADIENT_READY, LIFETIME, NO_CALL, Op, Parameter, TensorSpec, Trace
from dryfit._transform.editing import Edit, ceil_div, copy_kernel, gradients_of
from dryfit._workload.mesh import Mesh, dtypes_of

_GATHER_STREAM, _REDUCE_STREAM = 1, 2


@dataclass
class _Visit:
    """A stretch of ops during which a unit's weights are whole."""

    unit: int
    first: int
    last: int


def shard(trace: Trace, mesh: Mesh) -> Trace:
    """Shard the gradients along the mesh's `shard` axis, and the parameters too if its policy says so."""
    edit, ops = Edit(trace), list(trace.ops)
    unit_of_module = units_of_modules(trace)
    units = _units(trace, unit_of_module)
    has_master = dtypes_of(trace.workload).has_master_copy
    shards = {parameter.storage: parameter for parameter in trace.parameters}
    resident = trace.resident
    if mesh.policy.parameters.is_sharded:
        shards = {p.storage: _shard_of(edit, p, mesh.shard, has_master) for p in trace.parameters}
        resident = tuple(shards[storage].storage if storage in shards else storage for storage in resident)
        _gather_weights(edit, units, _visits(trace, unit_of_module, units), mesh)
    _scatter_gradients(edit, ops, units, shards, mesh, has_master)
    note = f"FSDP shards each of {len(units) - 1} blocks as a unit and the rest as one, and prefetches one unit"
    sharded = edit.finish(ops, parameters=list(shards.values()), resident=resident)
    return sharded.assuming(note) if mesh.policy.parameters.is_sharded else sharded


def _units(trace: Trace, unit_of_module: list[int]) -> dict[int, list[Parameter]]:
    """Return each unit's parameters. One that several blocks hold belongs to the root."""
    holders: defaultdict[int, set[int]] = defaultdict(set)
    for module, unit in zip(trace.modules, unit_of_module, strict=True):
        for number in module.parameters:
            holders[number].add(unit)
    units: dict[int, list[Parameter]] = {ROOT: []}
    for number, parameter in enumerate(trace.parameters):
        units.setdefault(holders[number].pop() if len(holders[number]) == 1 else ROOT, []).append(parameter)
    return units


def _visits(trace: Trace, unit_of_module: list[int], units: dict[int, list[Parameter]]) -> list[_Visit]:
    places = (
        (unit_of_module[trace.module_of(op)], "backward" if op.phase in BACKWARD_PHASES else op.phase, index)
        for index, op in enumerate(trace.ops)
        if op.call != NO_CALL
    )
    visits = []
    for (unit, _), group in groupby((p for p in places if p[0] != ROOT and p[0] in units), lambda p: p[:2]):
        indices = [index for _, _, index in group]
        visits.append(_Visit(unit, indices[0], indices[-1]))
    return visits


def shard_numel(spec: TensorSpec, ranks: int) -> int:
    """Return the elements of one rank's shard. The first dimension is padded to a multiple of the ranks."""
    rows = spec.shape[0] if spec.shape else 1
    return ceil_div(rows, ranks) * (spec.numel // rows) if rows else 0


def _shard_of(edit: Edit, parameter: Parameter, ranks: int, has_master: bool) -> Parameter:
    spec, stored_bytes = parameter.spec, edit.storages[parameter.storage].nbytes
    is_packed = stored_bytes < spec.nbytes
    dtype = "float32" if has_master and spec.is_float else spec.dtype
    flat = TensorSpec.dense((shard_numel(spec, ranks),), dtype, spec.requires_grad)
    storage = edit.new_storage(ceil_div(stored_bytes, ranks) if is_packed else flat.nbytes, "weight")
    return Parameter(parameter.name, flat, storage)


def _gather_weights(edit: Edit, units: dict[int, list[Parameter]], visits: list[_Visit], mesh: Mesh) -> None:
    """Add the all-gathers. Each fills a flat buffer that is copied out, while the next unit's is under way."""
    ops = edit.trace.ops
    visits = [_Visit(ROOT, 0, len(ops) - 1), *visits]
    weights = [tuple(parameter.storage for parameter in units[visit.unit]) for visit in visits]
    sizes = [sum(edit.storages[storage].nbytes for storage in storages) for storages in weights]
    buffers = [(edit.new_storage(nbytes, "temporary", _GATHER_STREAM),) for nbytes in sizes]
    copies = {size: copy_kernel(size) for size in set(sizes)}

    def gather(number: int, place: Op) -> Op:
        kernel = collective("all_gather", sizes[number], mesh.group("shard"))
        return place.beside(kernel, writes=buffers[number], allocates=buffers[number], stream="communication")

    edit.before[0].append(gather(0, ops[0]))
    for number, visit in enumerate(visits):
        place = ops[visit.first]
        copy_out = place.beside(copies[sizes[number]], reads=buffers[number], allocates=weights[number])
        prefetch = [gather(number + 1, place)] if number + 1 < len(visits) else []
        release = place.beside(LIFETIME, frees=buffers[number])
        # Forward frees a buffer only once the next gather has begun; backward frees it at once.
        is_backward = place.phase in BACKWARD_PHASES
        edit.before[visit.first] += [copy_out, release, *prefetch] if is_backward else [copy_out, *prefetch, release]
        edit.after[visit.last].append(ops[visit.last].beside(LIFETIME, frees=weights[number]))


def _scatter_gradients(
    edit: Edit,
    ops: list[Op],
    units: dict[int, list[Parameter]],
    shards: dict[int, Parameter],
    mesh: Mesh,
    has_master: bool,
) -> None:
    """Add the reduce-scatters. Once a unit has all its gradients, they go through one buffer into this rank's shard."""
    ready = gradients_of(ops)
    trained = [[p for p in parameters if p.storage in ready] for parameters in units.values()]
    ends = sorted(((max(ready[p.storage][0] for p in unit), unit) for unit in trained if unit), key=lambda end: end[0])
    previous_buffer: tuple[int, ...] = ()
    for end, parameters in ends:
        place = ops[end]
        whole = tuple({ready[p.storage][1]: None for p in parameters})
        slice_bytes = sum(shard_numel(p.spec, mesh.shard) * p.spec.item_bytes for p in parameters)
        kept_bytes = sum(4 * shard_numel(p.spec, mesh.shard) for p in parameters) if has_master else slice_bytes
        buffer = (edit.new_storage(slice_bytes * mesh.shard, "temporary"),)
        kept = (edit.new_storage(kept_bytes, "gradient", _REDUCE_STREAM),)
        reduce = collective("reduce_scatter", slice_bytes * mesh.shard, mesh.group("shard"))
        edit.after[end] += [
            place.beside(LIFETIME, reads=previous_buffer, frees=previous_buffer),
            place.beside(copy_kernel(slice_bytes * mesh.shard), allocates=buffer, frees=whole),
            place.beside(reduce, writes=buffer, allocates=kept, stream="communication"),
        ]
        if mesh.replicate > 1:
            across = collective("all_reduce", slice_bytes, mesh.group("replicate"))
            edit.after[end].append(place.beside(across, writes=buffer, stream="communication"))
        edit.after[end] += [
            place.beside(GRADIENT_READY, reads=(shards[p.storage].storage,), writes=kept) for p in parameters
        ]
        previous_buffer = buffer
    for index, op in enumerate(ops):
        if op.kernel is GRADIENT_READY:
            ops[index] = op.beside(LIFETIME, frees=op.frees)
    if ends:
        edit.after[len(ops) - 1].append(ops[-1].beside(LIFETIME, reads=previous_buffer, frees=previous_buffer))
