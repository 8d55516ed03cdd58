"""Tensor parallelism as Megatron-LM lays it out, found from the flow of data and not from layer names.

Within a block, products that widen the hidden state are split by columns, the product that narrows it again is split
by rows, and everything between them works on a slice. Embeddings, the output head and the loss are split by vocabulary.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from dryfit._base.errors import WorkloadError
from dryfit._ir.collectives import collective
from dryfit._ir.flops import factor_positions, product_of
from dryfit._ir.kinds import kind_of
from dryfit._ir.module_tree import repeated_blocks
from dryfit._ir.trace import ENTER, EXIT, FORWARD_PHASES, HOST, Kernel, Op, TensorSpec, Trace
from dryfit._transform.editing import Edit, ceil_div, gradients_of
from dryfit._transform.weight_products import WeightUses, weight_uses
from dryfit._workload.mesh import Mesh

_ADAPTER_RATIO = 8  # a product that widens its input more than this is an adapter's second half, and is not split


class _Split(NamedTuple):
    columns: set[int]
    rows: set[int]
    reducers: set[int]  # of the column weights that share an input, the one whose backward comes last


def tensor_parallel(trace: Trace, mesh: Mesh) -> Trace:
    degree = mesh.tensor
    _check_heads(trace, degree)
    uses = weight_uses(trace)
    split = _find_split(trace, uses)
    if not split.rows:
        raise WorkloadError(
            f"{trace.workload.model} has no attention or MLP blocks for tensor parallelism to split. Use ddp or fsdp."
        )
    split.columns.update(uses.heads)
    split.reducers.update(uses.heads)
    split_weights = split.columns | split.rows | uses.tables
    sliced = {trace.parameters[number].storage for number in split_weights}
    sliced.update(storage for storage, (_, role, _, _) in enumerate(trace.storages) if role == "cache")
    for index, product in uses.products.items():
        op = trace.ops[index]
        if product.parameter in split.columns and op.kernel.name == "aten.addmm":
            sliced.update(s for s in op.reads[:1] if s in uses.copies or trace.storages[s].role == "weight")
    sliced.update(trace.parameters[number].storage for copy, number in uses.copies.items() if copy in sliced)

    edit = Edit(trace)
    ops = _slice_ops(edit, uses, split, sliced, degree)
    for weight, (_, gradient) in gradients_of(trace.ops).items():
        (sliced.add if weight in sliced else sliced.discard)(gradient)
    for storage in sliced:
        edit.resize(storage, ceil_div(trace.storages[storage].nbytes, degree))
    parameters = [p._replace(spec=_sliced_spec(p.spec, degree)) if p.storage in sliced else p for p in trace.parameters]
    return edit.finish(ops, parameters=parameters).assuming(
        "Tensor parallelism splits attention, MLPs, embeddings and the loss; the hidden state between them is whole"
    )


def _check_heads(trace: Trace, degree: int) -> None:
    counts = {name: trace.facts[name] for name in ("attention_heads", "key_value_heads") if name in trace.facts}
    if not counts:
        fused = (op.kernel for op in trace.ops if kind_of(op.kernel) == "attention")
        common = math.gcd(*{kernel.tensor("key").shape[1] for kernel in fused})
        counts = {"attention_heads": common} if common else {}
    for name, heads in counts.items():
        if heads % degree:
            possible = ", ".join(str(n) for n in range(1, heads + 1) if all(c % n == 0 for c in counts.values()))
            raise WorkloadError(
                f"Tensor parallelism over {degree} GPUs does not divide the model's {heads} "
                f"{name.replace('_', ' ')}. Use a degree of {possible}."
            )


def _find_split(trace: Trace, uses: WeightUses) -> _Split:
    split, blocks = _Split(set(), set(), set()), set(repeated_blocks(trace.modules))
    start = 0
    for index, op in enumerate(trace.ops):
        if op.kernel.trait == "marker" and op.phase in FORWARD_PHASES and trace.module_of(op) in blocks:
            if op.kernel is ENTER:
                start = index
            elif op.kernel is EXIT and trace.ops[start].reads:
                _split_block(trace, uses, range(start, index), split)
    return split


def _split_block(trace: Trace, uses: WeightUses, span: range, split: _Split) -> None:
    """A product is split by rows if only other products, and not the block's input, lead up to it."""
    block_input = -1
    feeders: dict[int, frozenset[int]] = {trace.ops[span.start].reads[0]: frozenset({block_input})}
    candidates = []
    for index in span:
        op = trace.ops[index]
        if op.kernel.trait in ("marker", "view"):
            continue
        if product := uses.products.get(index):
            sources = feeders.get(op.reads[product.activation_position], frozenset())
            shape = product_of(op.kernel)
            if sources and block_input not in sources and shape.n <= _ADAPTER_RATIO * shape.k:
                candidates.append((product.parameter, sources))
            sources = frozenset({index})
        else:
            floats = (s for s, spec in zip(op.reads, op.kernel.inputs, strict=False) if spec.is_float)
            sources = frozenset[int]().union(*(feeders.get(storage, ()) for storage in floats))
        feeders.update(dict.fromkeys(op.writes, sources))
    for row, sources in reversed(candidates):
        columns = [uses.products[index].parameter for index in sorted(sources)]
        if row not in split.columns and split.rows.isdisjoint(columns):
            split.rows.add(row)
            split.columns.update(columns)
            split.reducers.add(columns[0])


def _slice_ops(edit: Edit, uses: WeightUses, split: _Split, sliced: set[int], degree: int) -> list[Op]:
    """Follows slices through the ops, adding to `sliced`, and sums partial results where they arise."""
    trace = edit.trace
    table_shapes = {trace.parameters[table].spec.shape for table in uses.tables}
    kernels: dict[tuple[Kernel, tuple[bool, ...]], Kernel] = {}
    all_reduces: dict[int, Kernel] = {}
    ops = []
    for index, original in enumerate(trace.ops):
        op = original
        name, product = op.kernel.name, uses.products.get(index)
        is_table_gradient = name == "aten.embedding_dense_backward" and op.kernel.outputs[0].shape in table_shapes
        if op.kernel.trait not in ("marker", "view") and (is_table_gradient or not sliced.isdisjoint(op.reads)):
            is_partial = needs_sum = name == "aten.embedding"
            if product is not None and op.reads[product.weight_position] in sliced:
                is_backward = op.phase == "backward"
                is_partial = (product.parameter in split.rows) != is_backward
                needs_sum = is_partial and (not is_backward or product.parameter in split.reducers)
            elif product is not None:  # a whole weight gives a whole result
                is_partial = True
            if not is_partial:
                outputs = zip(op.writes, op.kernel.outputs, strict=True)
                sliced.update(s for s, spec in outputs if s in op.allocates and _can_be_sliced(spec))
            flags = tuple(storage in sliced and storage != HOST for storage in op.reads + op.writes)
            if (op.kernel, flags) not in kernels:
                kernels[op.kernel, flags] = _sliced_kernel(op.kernel, flags, degree)
            op = op.copy()
            op.kernel = kernels[op.kernel, flags]
            if needs_sum:
                nbytes = op.kernel.outputs[0].nbytes
                all_reduce = all_reduces.setdefault(
                    nbytes, collective("all_reduce", nbytes, Mesh(tensor=degree).group("tensor"))
                )
                edit.after[index].append(op.beside(all_reduce))
        ops.append(op)
    return ops


def _can_be_sliced(spec: TensorSpec) -> bool:
    return spec.numel > 1 and (spec.is_float or (spec.dtype == "bool" and len(spec.shape) > 2))  # dropout's mask


def _sliced_spec(spec: TensorSpec, degree: int, axis: int | None = None) -> TensorSpec:
    if not spec.shape:
        return spec
    shape = list(spec.shape)
    if axis is None or not -len(shape) <= axis < len(shape):
        axis = max(range(len(shape)), key=lambda axis: (shape[axis] % degree == 0, shape[axis]))
    shape[axis] = ceil_div(shape[axis], degree)
    return spec._replace(shape=tuple(shape))


def _sliced_kernel(kernel: Kernel, flags: tuple[bool, ...], degree: int) -> Kernel:
    specs, output = kernel.inputs + kernel.outputs, len(kernel.inputs)
    axes: dict[int, int] = {}
    if factors := factor_positions(kernel):
        left, right = factors
        if flags[left] and flags[right]:  # either a sum over slices, or attention's product for each head
            axes = {left: 0, right: 0, output: 0} if flags[output] else {left: -1, right: -2}
        else:
            axes = {left: -2, output: -2} if flags[left] else {right: -1, output: -1}
    elif kind_of(kernel) == "attention":
        axes = dict.fromkeys(range(len(specs)), 1)
    own = tuple(_sliced_spec(spec, degree, axes.get(i)) if flags[i] else spec for i, spec in enumerate(specs))
    return replace(kernel, inputs=own[:output], outputs=own[output:])
