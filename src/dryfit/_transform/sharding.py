"""The idea of ZeRO-2 alone: each block's gradients are reduce-scattered, and the weights stay whole."""

from dryfit._ir.collectives import collective
from dryfit._ir.experts import holders_of
from dryfit._ir.module_tree import blocks_of_modules
from dryfit._ir.sharding_units import Units
from dryfit._ir.trace import GRADIENT_READY, LIFETIME, Op, Parameter, Trace
from dryfit._transform.editing import Edit, copy_kernel, gradients_of
from dryfit._transform.fsdp.shards import shard_numel, unit_label
from dryfit._workload.mesh import Holders, Mesh

_REDUCE_STREAM = 2


def shard(trace: Trace, mesh: Mesh) -> Trace:
    """Shard the gradients. Once a block has all of its own, they go through one buffer into this rank's shard."""
    edit, ready, ops = Edit(trace), gradients_of(trace.ops), trace.ops
    by_block: dict[tuple[int, Holders], list[Parameter]] = {}  # divided experts are reduced among fewer ranks
    for parameter, block in zip(trace.parameters, Units(blocks_of_modules(trace)).of_parameters(trace), strict=True):
        if parameter.storage in ready:
            by_block.setdefault((block, holders_of(parameter, mesh)), []).append(parameter)

    buffer: tuple[int, ...] = ()
    for end, key in sorted((max(ready[p.storage][0] for p in held), key) for key, held in by_block.items()):
        whole = tuple(dict.fromkeys(ready[parameter.storage][1] for parameter in by_block[key]))
        edit.after[end].append(ops[end].beside(LIFETIME, reads=buffer, frees=buffer))
        buffer, reducing = _reduction(edit, ops[end], by_block[key], whole, key[1])
        edit.after[end] += reducing
    edit.after[len(ops) - 1].append(ops[-1].beside(LIFETIME, reads=buffer, frees=buffer))
    return edit.finish(op.beside(LIFETIME, frees=op.frees) if op.kernel is GRADIENT_READY else op for op in ops)


def _reduction(
    edit: Edit, place: Op, parameters: list[Parameter], whole: tuple[int, ...], holders: Holders
) -> tuple[tuple[int, ...], list[Op]]:
    """Return a block's flat buffer, and the ops that reduce it. With master weights the shard is then cast to fp32."""
    group, replicas, _ = holders
    has_master = edit.trace.workload.dtypes.has_master_copy
    slice_bytes = sum(shard_numel(p.spec, group.ranks) * p.spec.item_bytes for p in parameters)
    kept_bytes = sum(4 * shard_numel(p.spec, group.ranks) for p in parameters) if has_master else slice_bytes
    buffer = (edit.new_storage(slice_bytes * group.ranks, "temporary"),)
    kept = (edit.new_storage(kept_bytes, "gradient", _REDUCE_STREAM),)
    narrow = (edit.new_storage(slice_bytes, "temporary", _REDUCE_STREAM),) if has_master else ()
    edit.labels |= dict.fromkeys(buffer + kept + narrow, unit_label(parameters))

    kernels = [collective("reduce_scatter", slice_bytes * group.ranks, group)] if group.ranks > 1 else []
    kernels += [collective("all_reduce", slice_bytes, replicas)] if replicas.ranks > 1 else []
    return buffer, [
        place.beside(copy_kernel(slice_bytes * group.ranks), allocates=buffer, frees=whole),
        place.beside(LIFETIME, allocates=narrow + kept, frees=narrow),
        *(place.beside(kernel, writes=buffer, stream="communication") for kernel in kernels),
        *(place.beside(GRADIENT_READY, reads=(parameter.storage,), writes=kept) for parameter in parameters),
    ]
