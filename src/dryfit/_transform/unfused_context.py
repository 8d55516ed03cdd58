"""Context parallelism for attention that builds its scores: a rank has its own queries' scores against every key."""

from dryfit._ir.collectives import collective
from dryfit._ir.flops import factor_positions
from dryfit._ir.kinds import kind_of
from dryfit._ir.trace import Kernel, TensorSpec
from dryfit._transform.editing import Edit
from dryfit._workload.mesh import Group


def attends_unfused(kernel: Kernel, length: int) -> bool:
    """Return whether a kernel is the softmax of an attention among `length` tokens."""
    return kind_of(kernel) == "softmax" and _is_scores(kernel.inputs[0], length)


def widen_scores(edit: Edit, softmaxes: set[Kernel], length: int, group: Group) -> None:
    """Run each op on scores once for each rank's keys, and make room for all the scores, keys and values."""
    trace = edit.trace
    modules = {trace.module_of(op) for op in trace.ops if op.kernel in softmaxes}
    widened: set[int] = set()
    for index, op in enumerate(trace.ops):
        kernel = op.kernel
        if kernel.trait in ("view", "marker") or modules.isdisjoint(trace.lineage(trace.module_of(op))):
            continue
        operands = zip(op.reads + op.writes, kernel.inputs + kernel.outputs, strict=False)
        if not (scores := {storage for storage, spec in operands if _is_scores(spec, length)}):
            continue
        widened |= scores
        edit.after[index] += (op.beside(kernel) for _ in range(group.ranks - 1))
        if factors := factor_positions(kernel):
            if op.phase != "backward":  # the right factor is the keys or the values
                widened.add(op.reads[factors[1]])
                gather = collective("all_gather", kernel.inputs[factors[1]].nbytes * group.ranks, group)
                edit.before[index].append(op.beside(gather))
            elif _sums_over_queries(kernel, length):
                scatter = collective("reduce_scatter", kernel.outputs[0].nbytes * group.ranks, group)
                edit.after[index].append(op.beside(scatter))
    for storage in widened:
        edit.resize(storage, trace.storages[storage].nbytes * group.ranks)


def _is_scores(spec: TensorSpec, length: int) -> bool:
    """An attention sink adds a column to the scores, or a row to their transpose."""
    return len(spec.shape) > 2 and sorted(spec.shape[-2:]) in ([length, length], [length, length + 1])


def _sums_over_queries(product: Kernel, length: int) -> bool:
    """Whether a product of backward makes the gradient of the keys or of the values."""
    left, right = product.inputs[-2:]
    return _is_scores(right, length) or (_is_scores(left, length) and left.strides[-1] != 1)
