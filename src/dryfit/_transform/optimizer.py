"""The optimizer's state, temporaries and passes over memory, as torch and bitsandbytes run it."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from dryfit._ir.offload import CpuCode
from dryfit._ir.outlines import is_outline, unmerged
from dryfit._ir.trace import LIFETIME, Kernel, Label, Op, Parameter, Role, TensorSpec, Trace
from dryfit._transform.editing import Edit, ceil_div
from dryfit._transform.matrix_optimizers import SYNC, TensorUpdate, adafactor_update, muon_update, sweep_kernel
from dryfit._transform.offload import on_cpu
from dryfit._workload.habits.update import UpdateHabits
from dryfit._workload.trainer_defaults import BUILT_ON_TRAINER
from dryfit._workload.workload import Workload

STEP = Op(LIFETIME, "optimizer")  # the place beside which an update's ops are made


class Updated(NamedTuple):
    """A tensor that the optimizer is given."""

    name: str
    spec: TensorSpec  # of this rank's part
    shapes: tuple[tuple[int, ...], ...]  # of the whole parameter, or of each that it stands for in an outline
    whole_numel: int
    is_table: bool = False  # an embedding
    is_head: bool = False
    is_merged: bool = False  # in an outline, where only what is sure to be needed counts


class Update(NamedTuple):
    state: tuple[int, ...]  # the storages that the first update allocates for good
    ops: list[Op]


class _OptimizerCosts(NamedTuple):
    states: int  # tensors as large as the parameter
    has_temporary: bool  # foreach Adam takes the root of every second moment at once
    passes: int  # times that memory as large as the parameters is read or written
    sweeps: int  # foreach calls


_RULES = {
    # decay 2, first moment 3, second moment 2 + 3, root 2, bias correction 2, epsilon 2, update 4
    "adamw": _OptimizerCosts(2, True, 20, 8),
    "adam": _OptimizerCosts(2, True, 18, 7),
    "adamw-fused": _OptimizerCosts(2, False, 7, 1),
    "sgd-momentum": _OptimizerCosts(1, False, 8, 3),
    "sgd": _OptimizerCosts(0, False, 3, 1),
}
_MIN_8BIT_ELEMENTS, _MIN_PAGED_ELEMENTS = 4096, 100_000
_8BIT_BLOCK, _8BIT_PASSES = 256, 5
_HEAD = "lm_head"


def as_updated(stored: Trace, parameters: list[Parameter]) -> list[Updated]:
    """Return parameters, or this rank's shards of them, with what the optimizers ask of the whole ones."""
    whole, tables = {parameter.name: parameter for parameter in stored.parameters}, tables_of(stored)
    tensors = []
    for name, spec, _ in parameters:
        shape, numel = whole[name].spec.shape, whole[name].spec.numel
        if not is_outline(stored):
            tensors.append(Updated(name, spec, (shape,), numel, name in tables, _HEAD in name))
        else:  # embeddings and heads take more state, which the bounds would share out among the blocks
            others = (own for own in unmerged(stored, [whole[name]]) if not (own.name in tables or _HEAD in own.name))
            tensors.append(Updated(name, spec, tuple(own.spec.shape for own in others), numel, is_merged=True))
    return tensors


def tables_of(trace: Trace) -> set[str]:
    """Return the names of the embeddings' weights."""
    return {f"{module.name}.weight" for module in trace.modules if module.kind.endswith("Embedding")}


def preparing_ops(tensors: list[Updated], workload: Workload, cpu_code: CpuCode | None = None) -> list[Op]:
    """Return the ops that unscale and clip the gradients, where this workload does."""
    nbytes, ops = sum(tensor.spec.nbytes for tensor in tensors), list[Op]()

    def sweep(name: str, passes: int, sweeps: int) -> Op:
        kernel = sweep_kernel(name, passes * nbytes, len(tensors), sweeps)
        return on_cpu(STEP, passes * nbytes, cpu_code) if cpu_code else STEP.beside(kernel)

    if workload.dtypes.scales_loss:  # GradScaler divides the gradients, and the host waits to hear of overflows
        ops += [sweep("optimizer_unscale", 2, 1), STEP.beside(SYNC)]
    if UpdateHabits.of(workload).clips_gradients:  # one pass for the norms, and two to scale, whatever the norm is
        ops.append(sweep("optimizer_clip", 3, 2))
    return ops


def update_of(
    edit: Edit, tensors: list[Updated], workload: Workload, cpu_code: CpuCode | None = None, turns: int = 1
) -> Update:
    """Return the optimizer's own work. With `cpu_code`, it runs on the host and keeps its state there.

    So many ranks take `turns` at Muon's matrices.
    """

    def storage_for(tensor: Updated, nbytes: int, role: Role) -> int:
        storage = edit.new_storage(nbytes, role, device="host" if cpu_code else "gpu")
        edit.labels[storage] = Label(tensor.name, tensor.spec if nbytes == tensor.spec.nbytes else None)
        return storage

    state, ops, together = list[int](), list[Op](), list[Updated]()
    lingering: tuple[int, ...] = ()
    seen: Counter[tuple[Kernel, ...]] = Counter()
    for tensor in tensors:
        updates = _one_by_one(tensor, workload)
        if updates is None:
            together.append(tensor)
        for sizes, scratch_sizes, kernels, lingers in updates or ():
            state += (storage_for(tensor, size, "optimizer") for size in sizes)
            seen[kernels] += 1
            if workload.optimizer == "muon" and (seen[kernels] - 1) % turns:
                continue
            lingers = 0 if tensor.is_merged else lingers
            scratch = tuple(storage_for(tensor, size, "temporary") for size in scratch_sizes)
            ops += [STEP.beside(LIFETIME, allocates=scratch)] if scratch else []
            ops += map(_running, kernels)
            ops += [STEP.beside(LIFETIME, frees=lingering + scratch[lingers:])] if scratch else []
            lingering = scratch[:lingers]
    ops += [STEP.beside(LIFETIME, frees=lingering)] if lingering else []
    if together:
        name = "adamw" if workload.optimizer == "muon" else workload.optimizer
        rule, counter = _RULES[name], [4] * (name == "adamw-fused")  # the others keep their step counts on the host
        state += (
            storage_for(t, size, "optimizer") for t in together for size in counter + [t.spec.nbytes] * rule.states
        )
        # On a CPU, torch updates one tensor at a time, with two temporaries.
        copied = [max(together, key=lambda tensor: tensor.spec.nbytes)] * 2 if cpu_code else together
        scratch = tuple(storage_for(t, t.spec.nbytes, "temporary") for t in copied if rule.has_temporary)
        traffic_bytes = rule.passes * sum(tensor.spec.nbytes for tensor in together)
        kernel = sweep_kernel("optimizer_update", traffic_bytes, len(together), rule.sweeps)
        ops.append(STEP.beside(kernel, allocates=scratch, frees=scratch))
    return Update(tuple(state), [_moved_to_cpu(op, cpu_code) for op in ops] if cpu_code else ops)


@lru_cache(maxsize=2**12)
def _running(kernel: Kernel) -> Op:
    return STEP.beside(kernel)


def _moved_to_cpu(op: Op, cpu_code: CpuCode) -> Op:
    traffic_bytes = sum(spec.nbytes for spec in op.kernel.inputs + op.kernel.outputs)
    return op.running(on_cpu(op, traffic_bytes, cpu_code).kernel) if traffic_bytes else op


def _one_by_one(tensor: Updated, workload: Workload) -> list[TensorUpdate] | None:
    """Return the updates of an optimizer that takes one tensor at a time, or None if it takes all at once."""
    if workload.optimizer.endswith("adamw-8bit"):  # bitsandbytes waits for each
        kernel = sweep_kernel("optimizer_update", _8BIT_PASSES * tensor.spec.nbytes, 1, 1)
        return [TensorUpdate(_8bit_state_sizes(tensor, workload), (), (kernel, SYNC))]
    if workload.optimizer not in ("adafactor", "muon"):
        return None
    share = tensor.spec.numel / max(tensor.whole_numel, 1)
    if workload.optimizer == "adafactor":
        is_transformers = workload.trainer in BUILT_ON_TRAINER
        return [adafactor_update(shape, share, tensor.spec.dtype, is_transformers) for shape in tensor.shapes]
    if not tensor.is_merged and (tensor.is_table or tensor.is_head or len(tensor.shapes[0]) != 2):
        return None
    return [muon_update(shape, share, tensor.spec.dtype) for shape in tensor.shapes if len(shape) == 2]


def _8bit_state_sizes(tensor: Updated, workload: Workload) -> tuple[int, ...]:
    numel = tensor.spec.numel
    if numel < _MIN_8BIT_ELEMENTS or (tensor.is_table and UpdateHabits.of(workload).embedding_state_32bit):
        return (4 * numel,) * 2
    return (numel, 4 * ceil_div(numel, _8BIT_BLOCK)) * 2


def optimizer_notes(tensors: list[Updated], workload: Workload, *, on_host: bool = False) -> Iterator[str]:
    if workload.optimizer == "muon":
        yield "Muon orthogonalizes each whole matrix. AdamW updates the embeddings, the head and all other shapes"
    elif workload.optimizer == "adafactor":
        maker = "transformers'" if workload.trainer in BUILT_ON_TRAINER else "torch's"
        yield f"Adafactor is {maker}, without momentum"
    elif workload.optimizer == "paged-adamw-8bit" and not on_host:
        paged = [tensor for tensor in tensors if tensor.spec.numel >= _MIN_PAGED_ELEMENTS]
        nbytes = sum(2 * _8bit_state_sizes(tensor, workload)[0] for tensor in paged)
        yield (
            f"{nbytes / 2**20:,.0f} MiB of paged state is counted as on the GPU, though PyTorch's counters miss it. "
            "The driver may page it out when memory runs short, which is slow and is not relied on"
        )
