"""What surrounds the optimizer when it does not update the model's own weights: fp32 copies, or copies on the host."""

from dryfit._ir.trace import LIFETIME, Label, Op, TensorSpec
from dryfit._transform.loops.loop import Loop
from dryfit._transform.matrix_optimizers import sweep_kernel
from dryfit._transform.offload import copied
from dryfit._transform.optimizer import STEP, Update, Updated, optimizer_notes, preparing_ops, update_of
from dryfit._workload.sharding_policy import MemoryDevice


def with_master_weights(
    loop: Loop, tensors: list[Updated], *, has_wide_gradients: bool, on_host: bool = False
) -> Update:
    """Return the update of these tensors. `on_host` says that they and their gradients are there already.

    Unless `has_wide_gradients`, the gradients of 16-bit weights are cast to fp32 for the step.
    """
    workload, edit = loop.workload, loop.edit
    if workload.optimizer == "none" or not tensors:
        return Update((), [])
    masters = [_widened(tensor) for tensor in tensors] if workload.dtypes.has_master_copy else tensors
    copies = [master for master, tensor in zip(masters, tensors, strict=True) if master.spec != tensor.spec]
    offloads = "optimizer" in workload.offload and not on_host
    loop.assumptions += optimizer_notes(masters, workload, on_host=on_host or offloads)
    if on_host or offloads:
        update = update_of(edit, masters, workload, cpu_code="torch")
        if on_host:
            return update._replace(ops=preparing_ops(masters, workload, cpu_code="torch") + update.ops)
        loop.resident += _storages(loop, masters, "pinned") + _storages(loop, masters, "pinned")  # and the gradients
        nbytes = sum(master.spec.nbytes for master in masters)
        there, back = (copied(STEP, way, nbytes, overlaps=False) for way in ("to_host", "to_gpu"))
        program = "Megatron's --optimizer-cpu-offload" if workload.trainer == "megatron" else "torchao's CPU offload"
        loop.assumptions.append(
            f"As with {program}, the host updates its own copy of the weights, and gradients stay on the GPU. "
            "DeepSpeed's --parallel zero2 frees those too"
        )
        return update._replace(ops=[*preparing_ops(tensors, workload), there, *update.ops, back])

    update = update_of(edit, masters, workload)
    ops = preparing_ops(masters, workload) + update.ops
    if copies:
        loop.resident += _storages(loop, copies, "gpu")
        cast = sweep_kernel("optimizer_cast", sum(6 * copy.spec.numel for copy in copies), len(copies), 1)
        ops.append(STEP.beside(cast))
        if not has_wide_gradients:
            wide = tuple(edit.new_storage(copy.spec.nbytes, "gradient") for copy in copies)
            edit.labels |= {storage: Label(copy.name, copy.spec) for storage, copy in zip(wide, copies, strict=True)}
            ops = [STEP.beside(cast, allocates=wide), *ops, Op(LIFETIME, "optimizer", frees=wide)]
    return update._replace(ops=ops)


def _widened(tensor: Updated) -> Updated:
    is_narrow = tensor.spec.item_bytes < 4
    return tensor._replace(spec=TensorSpec.dense(tensor.spec.shape, "float32")) if is_narrow else tensor


def _storages(loop: Loop, tensors: list[Updated], device: MemoryDevice) -> list[int]:
    return [loop.labelled(tensor.spec.nbytes, "optimizer", tensor.name, device) for tensor in tensors]
