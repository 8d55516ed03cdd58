"""Rewrites a pass so that it holds the memory that it would under torch.compile.

The ops stay, for the time model to fuse. A tensor that never exists keeps its storage, with no bytes.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from dryfit._ir.kinds import kind_of
from dryfit._ir.module_tree import ROOT
from dryfit._ir.trace import BACKWARD_PHASES, ENTER, EXIT, HOST, LIFETIME, Kernel, Op, Trace
from dryfit._transform.compiling.buffers import plan_buffers
from dryfit._transform.compiling.partition import rematerialize
from dryfit._transform.compiling.regions import EAGER, Regions, compiles_blocks_only, is_fusable, values_read
from dryfit._transform.editing import Edit, renamed
from dryfit._transform.lifetimes import WORKING_ROLES, with_lifetimes, without_work
from dryfit._workload.habits.batching import BatchingHabits
from dryfit._workload.habits.passes import PassHabits
from dryfit._workload.objectives import rows_per_sample

CUT_BLOCKS_FACT = "cut_blocks"  # a pipeline may be cut inside a block, where a graph has no tensor to send
EAGER_MEMORY = "Memory is that of the eager model; torch.compile usually needs less"
_NOTABLE_MASK_BYTES = 2**28
_BROKEN = (
    "Some blocks read a tensor's values on the host, which breaks torch.compile's graph. Their memory is the eager "
    "model's; the compiled one may need less"
)
_UNSURE = (
    "Where the kernels package is installed, transformers' checkpoints break torch.compile's graph. The blocks' "
    "memory is therefore the eager model's. Their time is the compiled one's, and may be too short"
)


def compiled(trace: Trace) -> Trace:
    """Apply --compile to a pass's storages."""
    if not trace.workload.compile:
        return trace
    regions = Regions(trace)
    if trace.workload.mode == "generate" or regions.are_all_eager or CUT_BLOCKS_FACT in trace.facts:
        return replace(trace, warnings=(*trace.warnings, EAGER_MEMORY))
    edit = Edit(trace)
    ops, replaced = _functional(edit, regions)
    writes = Counter(storage for op in ops if op.kernel.trait != "marker" for storage in set(op.writes))
    mutated = {storage for storage, count in writes.items() if count > 1}
    never_freed = set(range(len(edit.storages))).difference(replaced, *(op.frees for op in ops))
    ops = [_without_shape_operands(op) for op in rematerialize(edit, ops, regions, mutated)]
    inner = _inner_storages(edit, ops, regions) - never_freed
    buffers = plan_buffers(edit, ops, regions, inner - mutated)
    for storage in buffers.inlined:
        edit.resize(storage, 0)
    ops = [_with_buffers(op, buffers.overwritten) if regions.of(op) != EAGER else op for op in ops]
    result = with_lifetimes(edit, ops, inner | replaced, buffers.needed_until)
    _add_zero_gradients(edit, result.ops, regions)
    scope = "each block" if compiles_blocks_only(trace) else "the whole model"
    doubts = (_UNSURE,) if regions.unsure else (_BROKEN,) if regions.broken else ()
    return replace(result, warnings=(*trace.warnings, *doubts, *_mask_warnings(trace))).assuming(
        f"torch.compile takes {scope}, with its default settings and no CUDA graphs"
    )


def _mask_warnings(trace: Trace) -> Iterator[str]:
    """A graph cannot read that a mask hides nothing, so transformers may build one where eager code does not."""
    workload = trace.workload
    nbytes = 2 * workload.micro_batch * rows_per_sample(workload) * (workload.seq or 0) ** 2
    is_whole_transformer = "attention_heads" in trace.facts and not compiles_blocks_only(trace)
    if nbytes < _NOTABLE_MASK_BYTES or workload.mode != "train" or not is_whole_transformer:
        return
    takes_masks = PassHabits.of(workload).layers == "transformers" and not BatchingHabits.of(workload).varlen_attention
    if takes_masks and any(op.kernel.arguments.get("is_causal") for op in trace.ops):
        yield (
            f"Under torch.compile, transformers may build an attention mask of {nbytes / 2**30:.3g} GiB, which is not "
            "counted (--habit padding_mask=true counts it)"
        )


def _functional(edit: Edit, regions: Regions) -> tuple[list[Op], set[int]]:
    """Return the ops as a graph has them: with no views, and with a new tensor for the result of an in-place op.

    The second result has the storages whose later life has gone to such a tensor.
    """
    ops: list[Op] = []
    names: dict[int, int] = {}
    replaced: set[int] = set()
    places: dict[int, tuple[int, str]] = {}
    for original in edit.trace.ops:
        op, place = renamed(original, names), (regions.of(original), original.phase)
        if place[0] != EAGER and op.kernel.trait == "view" and not op.allocates:
            ops += without_work(op)
            continue
        if place[0] != EAGER and _overwrites_whole(edit, op) and places.get(old := op.writes[0]) == place:
            new = names[original.writes[0]] = edit.copy_of(old)
            replaced.add(old)
            frees = tuple(new if storage == old else storage for storage in op.frees)
            op = replace(op, kernel=_out_of_place(op.kernel), writes=(new,), allocates=(new,), frees=frees)
        places |= dict.fromkeys(op.allocates, place)
        ops.append(op)
    return ops, replaced


def _overwrites_whole(edit: Edit, op: Op) -> bool:
    if op.allocates or len(op.writes) != 1 or op.writes[0] == HOST or not is_fusable(op.kernel):
        return False
    storage = edit.storages[op.writes[0]]
    is_whole = storage.role in WORKING_ROLES and op.kernel.outputs[0].nbytes == storage.nbytes
    return is_whole and kind_of(op.kernel) == "elementwise"


@lru_cache(maxsize=2**12)
def _out_of_place(kernel: Kernel) -> Kernel:
    is_named_so = kernel.name.endswith("_") and not kernel.name.endswith("__")
    return replace(kernel, name=kernel.name[:-1]) if is_named_so else kernel


def _without_shape_operands(op: Op) -> Op:
    needed = values_read(op)
    return op if needed is op.reads else replace(op, reads=tuple(s if s in needed else HOST for s in op.reads))


def _inner_storages(edit: Edit, ops: list[Op], regions: Regions) -> set[int]:
    """Return the storages that one region makes and no other code sees, whose lives the compiler therefore decides."""
    makers: dict[int, int] = {}
    seen_outside: set[int] = set()
    for op in ops:
        region = regions.of(op)
        if op.kernel is ENTER or op.kernel is EXIT:
            module = edit.trace.module_of(op)
            if op.phase not in BACKWARD_PHASES and module in (ROOT, regions.blocks[module]):
                seen_outside.update(op.reads)
        elif region == EAGER or op.kernel.trait == "marker":
            seen_outside.update(op.reads + op.writes)
        else:
            makers |= {storage: region for storage in op.allocates if storage in op.writes}
            seen_outside.update(storage for storage in op.reads + op.writes if makers.get(storage) != region)
    return {storage for storage in makers.keys() - seen_outside if edit.storages[storage].role in WORKING_ROLES}


def _add_zero_gradients(edit: Edit, ops: list[Op], regions: Regions) -> None:
    """Autograd gives a graph zeros as the gradient of each output that the loss does not use, such as the logits."""
    trace = edit.trace
    start = next((index for index, op in enumerate(ops) if op.phase in BACKWARD_PHASES), len(ops))
    exits = [index for index in range(start) if ops[index].kernel is EXIT and trace.module_of(ops[index]) == ROOT]
    end = next((index for index in range(start, len(ops)) if kind_of(ops[index].kernel) == "matmul"), None)
    if not exits or end is None or regions.of(ops[exits[-1]]) == EAGER:
        return
    unused = set(ops[exits[-1]].reads).difference(*(op.reads for op in ops[exits[-1] + 1 : start]))
    made = [s for op in ops[:start] if regions.of(op) == ROOT for s in op.allocates if s in unused]
    if zeros := tuple(edit.new_storage(edit.storages[storage].nbytes, "temporary") for storage in made):
        ops.insert(end, ops[end].beside(LIFETIME, frees=zeros))
        ops.insert(start, ops[start].beside(LIFETIME, allocates=zeros))


def _with_buffers(op: Op, overwritten: dict[int, int]) -> Op:
    if not overwritten.keys().isdisjoint(op.allocates):
        op = replace(op, allocates=tuple(storage for storage in op.allocates if storage not in overwritten))
    op = renamed(op, overwritten)
    is_decomposed = is_fusable(op.kernel) and kind_of(op.kernel) in ("softmax", "norm")
    return op.running(_generated(op.kernel)) if is_decomposed else op


@lru_cache(maxsize=2**12)
def _generated(kernel: Kernel) -> Kernel:
    """Mark a kernel as Inductor's, which has none of the scratch tensors of torch's own."""
    return replace(kernel, arguments={**kernel.arguments, "is_generated": True})
