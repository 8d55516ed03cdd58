"""Data parallelism with whole copies of the model: DDP, and nn.DataParallel."""

from collections import Counter
from collections.abc import Iterable

from dryfit._ir.collectives import collective
from dryfit._ir.experts import holders_of
from dryfit._ir.trace import EXIT, GRADIENT_READY, LIFETIME, NO_CALL, Op, Trace
from dryfit._transform.editing import Edit, copy_kernel, gradients_of, renamed
from dryfit._workload.habits.update import UpdateHabits
from dryfit._workload.mesh import Group, Mesh
from dryfit._workload.trainer_defaults import BUILT_ON_TRAINER

_FIRST_BUCKET_BYTES = 2**20
_COALESCED_BYTES = 10 * 2**20


def uses_ddp(mesh: Mesh) -> bool:
    """Whether training on this mesh all-reduces whole gradients. ZeRO-1 is DDP with a sharded optimizer."""
    return mesh.holders().everyone.ranks > 1 and not mesh.policy.gradients.is_sharded and not mesh.in_one_process


class Buckets:
    """DDP's second copy of the gradients, in buckets filled in the order that gradients are ready."""

    def __init__(self, edit: Edit, mesh: Mesh) -> None:
        trace = edit.trace
        parameters = {parameter.storage: parameter for parameter in trace.parameters}
        groups = {weight: holders_of(parameters[weight], mesh).everyone for weight in gradients_of(trace.ops)}
        self._sizes = {weight: parameters[weight].spec.nbytes for weight, group in groups.items() if group.ranks > 1}
        self._buckets: dict[int, tuple[int, int, Group]] = {}  # by the weight that completes it
        cap_bytes = UpdateHabits.of(trace.workload).ddp_bucket_cap_mb * 2**20
        last, filled = {group: weight for weight, group in groups.items()}, Counter[Group]()
        for weight, nbytes in self._sizes.items():
            group = groups[weight]
            filled[group] += nbytes
            if filled[group] >= (cap_bytes if self._buckets else _FIRST_BUCKET_BYTES) or weight == last[group]:
                self._buckets[weight] = (edit.new_storage(filled[group], "gradient"), filled.pop(group), group)
        unused = [p for p in trace.parameters if p.spec.requires_grad and p.storage not in groups]
        idle = edit.new_storage(sum(parameter.spec.nbytes for parameter in unused), "gradient")
        self.storages = (idle, *(storage for storage, _, _ in self._buckets.values()))
        # Trainer has DDP look for them, unless it checkpoints.
        finds_unused = trace.workload.trainer in BUILT_ON_TRAINER and not trace.workload.checkpointing
        advice = "gets no gradient, so DDP needs find_unused_parameters=True, or that parameter frozen"
        self.warnings = () if finds_unused else tuple(f"{parameter.name} {advice}" for parameter in unused[:1])

    def synchronized(self, ops: list[Op]) -> list[Op]:
        """Return the pass with each bucket reduced as soon as it is full, and the results copied back at its end."""
        copies = {nbytes: copy_kernel(nbytes) for nbytes in set(self._sizes.values())}
        ready = {index: weight for weight, (index, _) in gradients_of(ops).items() if weight in self._sizes}
        result = []
        for index, op in enumerate(ops):
            result.append(op)
            if index in ready:
                result.append(op.beside(copies[self._sizes[ready[index]]]))
                if bucket := self._buckets.get(ready[index]):
                    reduce = collective("all_reduce", *bucket[1:])
                    result.append(op.beside(reduce, writes=bucket[:1], stream="communication"))
        return result + [
            Op(copy_kernel(size), "backward", reads=(storage,)) for storage, size, _ in self._buckets.values()
        ]


def coalesced(sizes: Iterable[int]) -> list[int]:
    """Return the sizes of the flat buffers in which nn.DataParallel sends tensors of these sizes."""
    buffers = [0]
    for nbytes in sizes:
        if buffers[-1] >= _COALESCED_BYTES:
            buffers.append(0)
        buffers[-1] += nbytes
    return buffers


def data_parallel(trace: Trace, mesh: Mesh) -> Trace:
    """Return the trace of nn.DataParallel's device 0, which has all inputs and outputs, the loss and the gradients."""
    edit, ops = Edit(trace), trace.ops
    gpus, group = mesh.replicate, mesh.group("replicate")
    for nbytes in coalesced(trace.storages[parameter.storage].nbytes for parameter in trace.parameters):
        flat = (edit.new_storage(nbytes, "temporary"),)
        edit.before[0].append(ops[0].beside(collective("broadcast", nbytes, group), allocates=flat, frees=flat))
    ready = gradients_of(ops)
    local = {gradient: edit.new_storage(trace.storages[gradient].nbytes, "gradient") for _, gradient in ready.values()}
    whole_batch = [storage for storage in trace.resident if trace.storages[storage].role == "input"]
    whole_batch += [storage for op in ops if op.call == NO_CALL for storage in op.allocates if storage not in local]
    for storage in whole_batch:
        edit.resize(storage, trace.storages[storage].nbytes * gpus)

    end = max(index for index, op in enumerate(ops) if op.kernel is EXIT and op.phase == "forward")
    output_bytes = gpus * sum(trace.storages[storage].nbytes for storage in set(ops[end].reads) if storage >= 0)
    gathered = (edit.new_storage(output_bytes, "activation"),)
    edit.before[end].append(ops[end].beside(collective("all_gather", output_bytes, group), allocates=gathered))
    last_use = max(index for index, op in enumerate(ops) if op.phase == "forward")
    edit.after[last_use].append(ops[last_use].beside(LIFETIME, frees=gathered))

    if ready:  # no gradient is summed before all of them are there
        reduce = collective("reduce", sum(trace.storages[gradient].nbytes for gradient in local), group)
        edit.after[len(ops) - 1] += [
            Op(reduce, "backward", allocates=tuple(local), frees=tuple(local.values())),
            *(Op(GRADIENT_READY, "backward", reads=(w,), writes=(gradient,)) for w, (_, gradient) in ready.items()),
        ]
    return edit.finish(
        op.beside(LIFETIME, frees=op.frees) if op.kernel is GRADIENT_READY else renamed(op, local) for op in ops
    ).assuming("The figures are for device 0, which nn.DataParallel fills the most")
