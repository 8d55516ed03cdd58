"""Expert parallelism: each rank keeps some of a layer's experts, and tokens travel to them and back by all-to-all.

A rank sends out as many rows as it would have computed itself, and with even routing receives as many. So the grouped
products keep their rows and lose experts. The figures are those of the busiest rank, which receives more.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from dryfit._base.errors import WorkloadError
from dryfit._ir.collectives import collective
from dryfit._ir.experts import is_expert_stack
from dryfit._ir.flops import factor_positions
from dryfit._ir.trace import GRADIENT_READY, HOST, Kernel, Op, TensorSpec, Trace
from dryfit._transform.editing import Edit, ceil_div, copy_kernel, operands_of, renamed
from dryfit._transform.placements.placement import REPLICATE, Placement, Shard, StorageShard, local_spec, placement_of
from dryfit._workload.habits.splitting import SplittingHabits
from dryfit._workload.mesh import Mesh

READ_COUNTS = Kernel("dryfit.synchronize")  # the host needs the sizes of the messages
_COUNT_BYTES = 8


def expert_parallel(trace: Trace, mesh: Mesh) -> Trace:
    """Return the pass of the busiest of the ranks that divide the experts."""
    if trace.workload.mode == "generate":
        raise WorkloadError("Expert parallelism is not modelled for generation. Use tensor, which splits each expert.")
    runs = list(_runs_of_experts(trace))
    experts = _checked_experts(trace, runs, mesh.expert)
    load = min(SplittingHabits.of(trace.workload).expert_load, mesh.expert)
    rewrite = _Rewrite(trace, mesh, _divided_storages(trace, experts, mesh.expert))
    for run in runs:
        rewrite.route(run, load)
    return rewrite.finish().assuming(
        f"Each of {mesh.expert} ranks has {max(experts) // mesh.expert} of a layer's {max(experts)} experts",
        f"The busiest rank's experts get {load:g} times the mean of tokens in every layer. A router that is not "
        "balanced sends more (--habit expert_load)",
    )


def _is_grouped(kernel: Kernel) -> bool:
    return "offs" in kernel.input_names and factor_positions(kernel) is not None


def _runs_of_experts(trace: Trace) -> Iterator[list[int]]:
    """Yield the grouped products of each layer's forward, and those of its backward."""
    products = (index for index, op in enumerate(trace.ops) if _is_grouped(op.kernel))
    for _, run in groupby(products, lambda index: (trace.module_of(trace.ops[index]), trace.ops[index].phase)):
        yield list(run)


def _checked_experts(trace: Trace, runs: list[list[int]], degree: int) -> set[int]:
    """Return the layers' numbers of experts, once it is clear that the ranks can share them evenly."""
    if not any(map(is_expert_stack, trace.parameters)):
        raise WorkloadError(
            f"{trace.workload.model} has no routed experts stacked in a module named `experts`, which is what expert "
            "parallelism divides. Drop expert from --parallel."
        )
    if not runs:
        raise WorkloadError(
            f"The experts of {trace.workload.model} do not run as grouped products here, and expert parallelism is "
            "modelled only for those. Use tensor, which splits each expert."
        )
    counts = {trace.ops[run[0]].kernel.tensor("offs").numel for run in runs}
    if (common := math.gcd(*counts)) % degree:
        possible = ", ".join(str(ranks) for ranks in range(2, common + 1) if common % ranks == 0)
        raise WorkloadError(
            f"expert={degree} does not divide the model's {common} experts. Use a degree of {possible}."
        )
    return counts


def _divided_storages(trace: Trace, experts: set[int], degree: int) -> dict[int, Placement]:
    """Return the placement of all that has a slice for each expert: weights, their casts and their gradients."""
    placements: dict[int, Placement] = {}

    def divide(storage: int, spec: TensorSpec) -> bool:
        is_new = storage != HOST and storage not in placements and len(spec.shape) > 1 and spec.shape[0] in experts
        if is_new:
            placements[storage] = placement_of(spec, (Shard(0, degree),))
        return is_new

    specs = {parameter.storage: parameter.spec for parameter in trace.parameters}
    for parameter in filter(is_expert_stack, trace.parameters):
        divide(parameter.storage, parameter.spec)
    alike: list[list[tuple[int, TensorSpec]]] = []  # the operands of ops that treat each expert by itself
    for op in trace.ops:
        kernel = op.kernel
        operands = zip(op.reads + op.writes, operands_of(kernel), strict=False)
        if kernel is GRADIENT_READY:
            alike.append([(storage, specs[op.reads[0]]) for storage in op.reads + op.writes])
        elif _is_grouped(kernel):
            for storage, spec in operands:
                if len(spec.shape) == 3:
                    divide(storage, spec)
        elif kernel.outputs and kernel.outputs[0].shape[:1] and kernel.outputs[0].shape[0] in experts:
            rank = len(kernel.outputs[0].shape)
            if (
                kernel.trait not in ("view", "marker")
                and "indices" not in kernel.input_names
                and not factor_positions(kernel)
            ):
                alike.append([(storage, spec) for storage, spec in operands if len(spec.shape) == rank])
    is_growing = True
    while is_growing:
        reached = [operands for operands in alike if any(storage in placements for storage, _ in operands)]
        is_growing = bool([storage for operands in reached for storage, spec in operands if divide(storage, spec)])
    return placements


class _Rewrite:
    def __init__(self, trace: Trace, mesh: Mesh, placements: dict[int, Placement]) -> None:
        self._trace, self._mesh, self._placements, self._edit = trace, mesh, placements, Edit(trace)
        self._ops = list(trace.ops)
        self._rows_of_op: dict[int, tuple[int, int]] = {}  # the rows that were traced, and those that arrive
        self._kernels: dict[tuple[object, ...], Kernel] = {}

    def route(self, run: list[int], load: float) -> None:
        """Put all-to-alls around a layer's grouped products, and give those the rows that arrive."""
        ops, edit, first = self._ops, self._edit, self._ops[run[0]]
        # The other products make the weights' gradients. They read the same rows, and make none.
        if not (by_weights := [index for index in run if len(ops[index].kernel.inputs[1].shape) == 3]):
            return
        sent = ops[by_weights[0]].kernel.inputs[0]
        rows, arriving = sent.shape[0], math.ceil(sent.shape[0] * load)
        self._rows_of_op |= dict.fromkeys(range(run[0], run[-1] + 1), (rows, arriving))
        nbytes = arriving * sent.shape[-1] * sent.item_bytes
        if first.phase != "backward":
            counts = collective("all_to_all", _COUNT_BYTES * first.kernel.tensor("offs").numel, self._mesh.expert_group)
            edit.before[run[0]] += [first.beside(counts), first.beside(READ_COUNTS)]
        edit.before[run[0]] += self._exchange(ops[by_weights[0]].reads[0], run[0] - 1, first, nbytes)
        edit.after[run[-1]] += self._exchange(ops[by_weights[-1]].writes[0], run[-1], ops[run[-1]], nbytes)

    def _exchange(self, storage: int, until: int, place: Op, nbytes: int) -> list[Op]:
        """Return the all-to-all that fills a storage. The ops that made it, up to `until`, now make what is sent."""
        ops, edit = self._ops, self._edit
        made = next((index for index in range(until, -1, -1) if storage in ops[index].allocates), None)
        if made is None:
            raise WorkloadError(
                f"Nothing routes tokens to {self._trace.module_name(place)}. Drop expert from --parallel."
            )
        sent = edit.new_storage(edit.storages[storage].nbytes, "temporary")
        ops[made : until + 1] = (renamed(op, {storage: sent}) for op in ops[made : until + 1])
        # Ranks of the tensor axis that hold a slice of the tokens each send their own.
        senders = self._mesh.tensor if self._trace.workload.sequence_parallel else 1
        kernel = collective("all_to_all", nbytes // senders, self._mesh.expert_group)
        # Rows travel in the order of the ranks and are multiplied in that of the experts, with a copy in between.
        copy, reordered = (
            self._kernels.setdefault((nbytes,), copy_kernel(nbytes)),
            edit.new_storage(nbytes, "temporary"),
        )
        return [
            place.beside(kernel, reads=(sent,), writes=(storage,), allocates=(storage,), frees=(sent,)),
            place.beside(copy, reads=(storage,), allocates=(reordered,), frees=(reordered,)),
        ]

    def finish(self) -> Trace:
        trace, edit = self._trace, self._edit
        traced_bytes = [storage.nbytes for storage in edit.storages]
        for storage, placement in self._placements.items():
            if isinstance(placement, StorageShard):
                edit.resize(storage, placement.scaled(traced_bytes[storage]))
        ops = [self._local_op(op, self._rows_of_op.get(index)) for index, op in enumerate(self._ops)]
        for index, (rows, arriving) in self._rows_of_op.items():
            local, traced = ops[index], self._ops[index].kernel
            operands = (local.reads + local.writes, operands_of(local.kernel), operands_of(traced))
            for storage, spec, traced_spec in zip(*operands, strict=False):
                if storage != HOST and spec.numel > traced_spec.numel:
                    edit.resize(storage, ceil_div(traced_bytes[storage] * arriving, rows))
        parameters = [
            p._replace(spec=local_spec(p.spec, self._placements.get(p.storage, REPLICATE))) for p in trace.parameters
        ]
        return edit.finish(ops, parameters=parameters)

    def _local_op(self, op: Op, rows: tuple[int, int] | None) -> Op:
        kernel, storages = op.kernel, op.reads + op.writes
        if kernel.trait == "marker" or (rows is None and self._placements.keys().isdisjoint(storages)):
            return op
        placements = tuple(self._placements.get(storage, REPLICATE) for storage in storages)
        local = self._kernels.get(key := (kernel, rows, placements))
        if local is None:
            local = self._kernels[key] = self._local_kernel(kernel, placements, rows)
        return op.running(local)

    def _local_kernel(self, kernel: Kernel, placements: tuple[Placement, ...], rows: tuple[int, int] | None) -> Kernel:
        names = (*kernel.input_names, *[""] * len(kernel.outputs))
        is_divided = any(placement != REPLICATE for placement in placements)
        is_batched, specs = is_divided and kernel.name in ("aten.bmm", "aten.baddbmm"), []
        for name, spec, placement in zip(names, operands_of(kernel), placements, strict=True):
            if name == "offs":
                specs.append(spec._replace(shape=(spec.numel // self._mesh.expert,)))
            elif placement == REPLICATE and is_batched:  # an adapter stays whole, and a rank uses its experts' part
                specs.append(local_spec(spec, placement, (Shard(0, self._mesh.expert),)))
            elif placement == REPLICATE and rows:
                specs.append(_with_rows(spec, *rows))
            else:
                specs.append(local_spec(spec, placement))
        count = len(kernel.inputs)
        return replace(kernel, inputs=tuple(specs[:count]), outputs=tuple(specs[count:]))


def _with_rows(spec: TensorSpec, traced: int, arriving: int) -> TensorSpec:
    """Return a tensor with more rows, if its outermost dimension counts them."""
    dims = [dim for dim, size in enumerate(spec.shape) if size > 1]
    outermost = max(dims, key=spec.strides.__getitem__, default=None)
    if outermost is None or spec.shape[outermost] != traced:
        return spec
    return spec._replace(shape=tuple(arriving if dim == outermost else size for dim, size in enumerate(spec.shape)))
