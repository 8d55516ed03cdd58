"""FSDP as accelerate applies torch's fully_shard, and ZeRO-2, which shards only the gradients."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from itertools import groupby, takewhile
from typing import NamedTuple

from dryfit._ir.collectives import collective
from dryfit._ir.module_tree import ROOT, blocks_of_modules, frozen_parts, in_frozen_parts
from dryfit._ir.sharding_units import Units, fsdp_units
from dryfit._ir.trace import BACKWARD_PHASES, GRADIENT_READY, LIFETIME, NO_CALL, Label, Op, Parameter, TensorSpec, Trace
from dryfit._transform.editing import Edit, ceil_div, copy_kernel, gradients_of
from dryfit._workload.mesh import Mesh, dtypes_of

_GATHER_STREAM, _REDUCE_STREAM = 1, 2


class _Visit(NamedTuple):
    """A stretch of ops for which a unit's weights must be whole. The next visit's gather starts with it."""

    unit: int
    first: int
    last: int
    gathers: bool = True  # or else the weights are still whole from forward


class _Reduction(NamedTuple):
    """The reduce-scatter of one unit's whole gradients."""

    after: int  # the op
    parameters: list[Parameter]
    gradients: tuple[int, ...]


def shard(trace: Trace, mesh: Mesh) -> Trace:
    """Shard the gradients along the mesh's `shard` axis, and the parameters too if its policy says so."""
    edit, ops, is_fsdp = Edit(trace), list(trace.ops), mesh.policy.parameters.is_sharded
    units = fsdp_units(trace) if is_fsdp else Units(blocks_of_modules(trace))
    held: dict[int, list[Parameter]] = {}
    whole = in_frozen_parts(trace)
    for number, (parameter, unit) in enumerate(zip(trace.parameters, units.of_parameters(trace), strict=True)):
        if number not in whole:
            held.setdefault(unit, []).append(parameter)
    has_master = dtypes_of(trace.workload).has_master_copy
    shards = {parameter.storage: parameter for parameter in trace.parameters}
    resident, visits = trace.resident, _visits(trace, units, held) if is_fsdp else []
    if is_fsdp:
        sharded_parameters = (parameter for number, parameter in enumerate(trace.parameters) if number not in whole)
        shards |= {p.storage: _shard_of(edit, p, mesh.shard, has_master) for p in sharded_parameters}
        edit.labels |= {p.storage: Label(p.name, p.spec) for p in trace.parameters}
        resident = tuple(shards[storage].storage if storage in shards else storage for storage in resident)
        _gather_weights(edit, held, visits, mesh)
    _scatter_gradients(edit, ops, _reductions(trace, held, visits), shards, mesh, has_master)
    sharded = edit.finish(ops, parameters=list(shards.values()), resident=resident)
    return sharded.assuming(*_assumptions(trace, units, held)) if is_fsdp else sharded


def _assumptions(trace: Trace, units: Units, held: dict[int, list[Parameter]]) -> Iterator[str]:
    blocks = held.keys() - {ROOT, units.embedding, units.head} - units.batch_norms
    ends = ", one for the embedding" if units.embedding in held else ""
    ends += ", one for the head" if units.head in held else ""
    yield f"FSDP has a unit for each of {len(blocks)} blocks{ends} and one for the rest, and prefetches one unit"
    if frozen_parts(trace):
        yield "Only the denoiser is sharded; each GPU holds the pipeline's other models whole"
    if units.batch_norms:
        yield "Each batch norm is sharded as its own unit in fp32, since it raises with 16-bit weights under FSDP"
    if any(storage.unsharded_bytes for storage in trace.storages):
        yield "FSDP shards only parameters, so each GPU keeps bitsandbytes' scales, or GPTQ's or AWQ's weights, whole"
    dtypes = dtypes_of(trace.workload)
    if dtypes.has_master_copy and trace.workload.mode == "train":
        yield (
            f"FSDP gathers weights and reduces gradients in {dtypes.reduction}, with autocast on. "
            "DDP keeps both in float32, so the two differ in their numerics"
        )


def _visits(trace: Trace, units: Units, held: Container[int]) -> list[_Visit]:
    """Return the visits in the order in which they begin."""
    end, is_training = len(trace.ops) - 1, trace.workload.mode == "train"
    places = [
        (unit, "backward" if op.phase in BACKWARD_PHASES else op.phase, index)
        for index, op in enumerate(trace.ops)
        if op.call != NO_CALL and (unit := units.of_module[trace.module_of(op)]) != ROOT and unit in held
    ]
    stretches = list(_stretches(place for place in places if place[0] not in units.batch_norms))
    if units.batch_norms:  # they do not interrupt the block around them
        stretches += (stretch for stretch in _stretches(places) if stretch.unit in units.batch_norms)
    by_unit: defaultdict[int, list[_Visit]] = defaultdict(list)
    for stretch in stretches:
        by_unit[stretch.unit].append(stretch)

    visits = [_Visit(ROOT, 0, end)] if ROOT in held else []
    for unit, own in by_unit.items():
        backward = [stretch for stretch in own if trace.ops[stretch.first].phase in BACKWARD_PHASES]
        # torch frees a unit once its first input has a gradient. Token ids get none, so their unit stays to the end.
        if unit == units.embedding and is_training:  # backward prefetches it even if it is frozen
            visits += [*own[: len(own) - len(backward)], _Visit(unit, backward[0].first if backward else end, end)]
        elif not units.stays_gathered(unit):
            visits += own
        elif not is_training:  # no backward ever frees it
            visits.append(_Visit(unit, 0, end))
        else:
            is_freed_early = bool(backward) and len(own) - len(backward) == 1  # a tied head begins with the ids
            visits.append(_Visit(unit, own[0].first, own[-1].last if is_freed_early else end))
            visits += (stretch._replace(gathers=False) for stretch in backward[:1])
    return sorted(visits, key=lambda visit: visit.first)


def _stretches(places: Iterable[tuple[int, str, int]]) -> Iterator[_Visit]:
    """Yield a visit for each run of ops that have the same unit and phase."""
    for (unit, _), group in groupby(places, lambda place: place[:2]):
        indices = [index for _, _, index in group]
        yield _Visit(unit, indices[0], indices[-1])


def shard_numel(spec: TensorSpec, ranks: int) -> int:
    """Return the elements of one rank's shard. The first dimension is padded to a multiple of the ranks."""
    rows = spec.shape[0] if spec.shape else 1
    return ceil_div(rows, ranks) * (spec.numel // rows) if rows else 0


def _shard_of(edit: Edit, parameter: Parameter, ranks: int, has_master: bool) -> Parameter:
    spec, stored = parameter.spec, edit.storages[parameter.storage]
    is_packed, gathered_bytes = stored.nbytes < spec.nbytes, stored.nbytes - stored.unsharded_bytes
    dtype = "float32" if has_master and spec.is_float else spec.dtype
    flat = TensorSpec.dense((shard_numel(spec, ranks),), dtype, spec.requires_grad)
    packed_bytes = ceil_div(gathered_bytes, ranks) + stored.unsharded_bytes
    storage = edit.new_storage(packed_bytes if is_packed else flat.nbytes, "weight")
    edit.resize(parameter.storage, gathered_bytes, stored.unsharded_bytes)
    return Parameter(parameter.name, flat, storage)


def _unit_label(parameters: list[Parameter]) -> Label:
    """Name a flat buffer after the module that holds all of its parameters."""
    modules = [parameter.name.split(".")[:-1] for parameter in parameters]
    shared = takewhile(lambda names: len(set(names)) == 1, zip(*modules, strict=False))
    return Label(".".join(names[0] for names in shared) or "(outside the blocks)")


def _gather_weights(edit: Edit, held: dict[int, list[Parameter]], visits: list[_Visit], mesh: Mesh) -> None:
    """Add the all-gathers. Each fills a flat buffer that is copied out, while the next unit's is under way."""
    ops = edit.trace.ops
    weights = {unit: tuple(parameter.storage for parameter in parameters) for unit, parameters in held.items()}
    sizes = {unit: sum(edit.storages[storage].nbytes for storage in storages) for unit, storages in weights.items()}
    copies = {size: copy_kernel(size) for size in set(sizes.values())}
    buffers = {v: (edit.new_storage(sizes[v.unit], "temporary", _GATHER_STREAM),) for v in visits if v.gathers}

    edit.labels |= {buffer: _unit_label(held[visit.unit]) for visit, (buffer,) in buffers.items()}

    def gather(visit: _Visit | None, place: Op) -> list[Op]:
        if visit is None or not visit.gathers:
            return []
        kernel = collective("all_gather", sizes[visit.unit], mesh.group("shard"))
        return [place.beside(kernel, writes=buffers[visit], allocates=buffers[visit], stream="communication")]

    if visits:
        edit.before[0] += gather(visits[0], ops[0])
    for visit, following in zip(visits, [*visits[1:], None], strict=False):
        place, before = ops[visit.first], edit.before[visit.first]
        prefetch = gather(following, place)
        if not visit.gathers:
            before += prefetch
            continue
        copy_out = place.beside(copies[sizes[visit.unit]], reads=buffers[visit], allocates=weights[visit.unit])
        release = place.beside(LIFETIME, frees=buffers[visit])
        # Backward frees a buffer at once. Forward frees it once the next gather has begun, or else when it ends.
        if place.phase in BACKWARD_PHASES:
            before += [copy_out, release, *prefetch]
        elif following is None or following.gathers:
            before += [copy_out, *prefetch, release]
        else:
            before.append(copy_out)
            forward_end = next(i for i in range(visit.first, len(ops)) if ops[i + 1].phase in BACKWARD_PHASES)
            edit.before[forward_end].append(ops[forward_end].beside(LIFETIME, frees=buffers[visit]))
        edit.after[visit.last].append(ops[visit.last].beside(LIFETIME, frees=weights[visit.unit]))


def _reductions(trace: Trace, held: dict[int, list[Parameter]], visits: list[_Visit]) -> list[_Reduction]:
    """Return the units' reductions in order. Each follows its unit's last gradient, and the freeing of its weights."""
    ready, reductions = gradients_of(trace.ops), []
    freed_at = {visit.unit: visit.last for visit in visits if visit.gathers}
    for unit, parameters in sorted(held.items()):
        if trained := [parameter for parameter in parameters if parameter.storage in ready]:
            places, gradients = zip(*(ready[parameter.storage] for parameter in trained), strict=True)
            reductions.append(_Reduction(max(*places, freed_at.get(unit, 0)), trained, tuple(dict.fromkeys(gradients))))
    return sorted(reductions, key=lambda reduction: reduction.after)


def _scatter_gradients(
    edit: Edit,
    ops: list[Op],
    reductions: list[_Reduction],
    shards: dict[int, Parameter],
    mesh: Mesh,
    has_master: bool,
) -> None:
    """Add the reduce-scatters. Once a unit has all its gradients, they go through one buffer into this rank's shard."""
    previous_buffer: tuple[int, ...] = ()
    for end, parameters, whole in reductions:
        place = ops[end]
        slice_bytes = sum(shard_numel(p.spec, mesh.shard) * p.spec.item_bytes for p in parameters)
        kept_bytes = sum(4 * shard_numel(p.spec, mesh.shard) for p in parameters) if has_master else slice_bytes
        buffer = (edit.new_storage(slice_bytes * mesh.shard, "temporary"),)
        kept = (edit.new_storage(kept_bytes, "gradient", _REDUCE_STREAM),)
        reduce = collective("reduce_scatter", slice_bytes * mesh.shard, mesh.group("shard"))
        narrow = (edit.new_storage(slice_bytes, "temporary", _REDUCE_STREAM),) if has_master else ()  # then cast
        edit.labels |= dict.fromkeys(buffer + kept + narrow, _unit_label(parameters))
        # A loop variable in torch's foreach_reduce keeps the last gradient alive. An embedding's unit has no other.
        copied = len(whole) - 1 if mesh.policy.parameters.is_sharded else len(whole)
        late = narrow + whole[copied:]
        edit.after[end] += [
            place.beside(LIFETIME, reads=previous_buffer, frees=previous_buffer),
            place.beside(copy_kernel(slice_bytes * mesh.shard), allocates=buffer, frees=whole[:copied]),
            place.beside(reduce, writes=buffer, allocates=narrow + kept, frees=late, stream="communication"),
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
    if reductions:
        edit.after[len(ops) - 1].append(ops[-1].beside(LIFETIME, reads=previous_buffer, frees=previous_buffer))
