"""Follows placements through forward and backward, and rewrites the trace as one rank runs it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from dryfit._ir.collectives import collective
from dryfit._ir.kinds import kind_of
from dryfit._ir.module_tree import ROOT, repeated_blocks
from dryfit._ir.trace import EXIT, GRADIENT_READY, HOST, LIFETIME, Kernel, Op, Phase, TensorSpec, Trace
from dryfit._transform.editing import Edit
from dryfit._transform.placements.partial_sums import PartialSums, Reduction
from dryfit._transform.placements.placement import (
    PARTIAL,
    REPLICATE,
    UNDECIDED,
    Placement,
    StorageShard,
    is_by_tokens,
    local_spec,
    shards_of,
)
from dryfit._transform.placements.rules import maps_elements
from dryfit._transform.placements.strategy import OpStrategy, local_kernel, strategy_of
from dryfit._transform.placements.token_exchange import TokenExchange
from dryfit._workload.mesh import Group


def distribute(
    trace: Trace, initial: Mapping[int, Placement], group: Group, tokens: TokenExchange | None = None
) -> Trace:
    """Return one rank's trace, with collectives wherever a tensor is not placed as its reader needs it.

    `initial` places resident storages. Any other weight is sharded if its first reader uses only a slice of it, as a
    bias or a depthwise filter is, and everything else is replicated. With `tokens`, a partial hidden state is
    reduce-scattered by tokens instead of all-reduced.
    """
    propagation = _Propagation(trace, initial, group, tokens)
    propagation.place_storages()
    return propagation.local_trace()


def _last_readers(ops: list[Op]) -> dict[Phase, dict[int, int]]:
    """Return the last op of each phase that computes with each storage."""
    last: defaultdict[Phase, dict[int, int]] = defaultdict(dict)
    for index, op in enumerate(ops):
        if op.kernel.trait not in ("view", "marker"):
            of_phase = last[op.phase]
            for storage in op.reads:
                of_phase[storage] = index
    return last


class _Propagation:
    """Visits the ops to place every storage, and then cuts the kernels to size, since a reader may place its input."""

    def __init__(
        self, trace: Trace, initial: Mapping[int, Placement], group: Group, tokens: TokenExchange | None
    ) -> None:
        self._trace, self._group, self._edit, self._tokens = trace, group, Edit(trace), tokens
        self._weights = {parameter.storage: parameter.spec for parameter in trace.parameters}
        self._placements: list[Placement] = [REPLICATE] * (len(trace.storages) + 1)  # HOST, which is -1, has the last
        for weight in self._weights:
            self._placements[weight] = UNDECIDED
        for storage, placement in initial.items():
            self._placements[storage] = placement
        self._partial_sums = PartialSums(trace.storages)
        self._last_readers = _last_readers(trace.ops)
        self._modules_with_whole_outputs = {ROOT, *repeated_blocks(trace.modules)}
        self._strategy_of_op: list[OpStrategy | None] = [None] * len(trace.ops)  # views and markers have none
        self._deferred_ops: dict[int, int] = {}  # by their undecided outputs
        self._weight_of_gradient: dict[int, int] = {}
        self._operators_without_rule: set[str] = set()
        self._strategies: dict[tuple[object, ...], OpStrategy] = {}
        self._kernels: dict[tuple[object, ...], Kernel] = {}
        self._distinct_kernels: dict[tuple[Kernel, tuple[TensorSpec, ...], tuple[TensorSpec, ...]], Kernel] = {}

    def place_storages(self) -> None:
        for index, op in enumerate(self._trace.ops):
            if op.kernel.trait == "marker":
                self._visit_marker(index, op)
            elif op.kernel.trait != "view":
                self._visit(index, op)
        for storage, index in list(self._deferred_ops.items()):  # nothing read these, so they follow their inputs
            self._placements[storage] = self._choose_strategy(index, self._trace.ops[index], None).outputs[0]

    def _visit(self, index: int, op: Op) -> None:
        placements = self._placements
        is_in_place = not op.allocates and op.writes and op.writes[0] != HOST and op.writes[0] in op.reads
        if self._tokens:
            self._scatter_inputs(index, op, is_in_place=bool(is_in_place))
        strategy = self._choose_strategy(index, op, placements[op.writes[0]] if is_in_place else None)
        carried = self._carried_sums(index, op, strategy) if strategy.summed or strategy.carried else []
        for storage, placement in zip(op.writes, strategy.outputs, strict=True):
            if storage != HOST and (carried or placement == PARTIAL):
                placements[storage] = PARTIAL
                self._partial_sums.record(index, storage, carried)
            elif storage in op.allocates:
                placements[storage] = placement
                if strategy.is_deferred:
                    self._deferred_ops[storage] = index
        for nbytes, ranks in strategy.all_reduces:
            self._edit.after[index].append(
                op.beside(collective("all_reduce", nbytes, self._group._replace(ranks=ranks)))
            )

    def _scatter_inputs(self, index: int, op: Op, *, is_in_place: bool) -> None:
        """Reduce the partial inputs before the strategy is chosen, since they may come out sharded by tokens."""
        inputs = [self._placements[storage] for storage in op.reads]
        if PARTIAL in inputs:
            if is_in_place and op.kernel.trait == "pointwise" and any(map(is_by_tokens, inputs)):
                self._reduce(index, op.writes[0])
            result = self._placements[op.writes[0]] if is_in_place else None
            self._carried_sums(index, op, self._strategy(op, result))

    def _strategy(self, op: Op, result: Placement | None) -> OpStrategy:
        inputs = [self._placements[storage] for storage in op.reads]
        key = (op.kernel, result, *inputs)
        strategy = self._strategies.get(key)
        if strategy is None:
            strategy = self._strategies[key] = strategy_of(op.kernel, inputs, result, self._group.ranks)
        return strategy

    def _choose_strategy(self, index: int, op: Op, result: Placement | None) -> OpStrategy:
        strategy = self._strategy(op, result)
        if strategy.gathered and not strategy.has_rule:
            self._operators_without_rule.add(op.kernel.name)
        self._strategy_of_op[index] = strategy
        for position, placement in strategy.decided:
            self._decide(op.reads[position], placement)
        return strategy

    def _decide(self, storage: int, placement: Placement) -> None:
        """Place an undecided storage, and with it whatever it was cast or copied from."""
        self._placements[storage] = placement
        if (index := self._deferred_ops.pop(storage, None)) is not None:
            self._choose_strategy(index, self._trace.ops[index], placement)

    def _carried_sums(self, index: int, op: Op, strategy: OpStrategy) -> list[int]:
        """Reduce the partial inputs that this op or a later one needs whole, and return the others."""
        for position in strategy.summed:
            self._reduce(index, op.reads[position])
        carried = list(dict.fromkeys(op.reads[position] for position in strategy.carried))
        for storage in carried:
            if self._last_readers[op.phase][storage] != index and storage not in op.writes:
                self._reduce(index, storage)
        return [storage for storage in carried if self._placements[storage] == PARTIAL]

    def _reduce(self, index: int, storage: int, *, may_scatter: bool = True) -> None:
        """Sum a storage over the ranks, if it is partial, in time for op `index`."""
        if self._placements[storage] != PARTIAL:
            return
        makers, storages = reduction = self._partial_sums.reduce(storage)
        if may_scatter and self._scatter(index, reduction):
            return
        for whole in storages:
            self._placements[whole] = REPLICATE
        kernel = collective("all_reduce", self._trace.storages[storages[0]].nbytes, self._group)
        ops, place = (self._edit.after, makers[0]) if makers else (self._edit.before, index)
        ops[place].append(self._trace.ops[place].beside(kernel, reads=(storages[0],), writes=(storages[0],)))

    def _scatter(self, index: int, reduction: Reduction) -> bool:
        """Reduce-scatter a sum by tokens if it has a row for each, and place anew what was computed from it."""
        ops, (makers, storages) = self._trace.ops, reduction
        if not self._tokens or not makers or ops[makers[0]].phase != ops[index].phase:
            return False
        first, later = ops[makers[0]], [ops[maker] for maker in makers[1:]]
        shard = self._tokens.shard_for(first.kernel.outputs[first.writes.index(storages[0])], storages[0])
        is_local = all(kind_of(op.kernel) == "elementwise" or maps_elements(op.kernel) for op in later)
        # A tensor that was whole before the sum was added to it in place must stay so.
        stays_whole = any(
            not ops[m].allocates and s not in storages[:n] for n, (m, s) in enumerate(zip(*reduction, strict=True)) if n
        )
        if shard is None or stays_whole or not is_local:
            return False
        self._tokens.scatter(storages[0], makers[0])
        self._placements[storages[0]] = shard
        for maker, op in zip(makers[1:], later, strict=True):
            self._visit(maker, op)
        return True

    def _visit_marker(self, index: int, op: Op) -> None:
        for storage in op.allocates:  # made by decode steps that the trace skips
            self._placements[storage] = UNDECIDED
        if op.kernel is GRADIENT_READY:
            self._place_gradient(index, op)
        elif op.kernel is EXIT and self._trace.module_of(op) in self._modules_with_whole_outputs:
            for storage in op.reads:
                self._reduce(index, storage)

    def _place_gradient(self, index: int, op: Op) -> None:
        """Bring a gradient to its weight's placement. The two have the same strides."""
        (weight,), (gradient,) = op.reads, op.writes
        self._reduce(index, gradient, may_scatter=False)
        self._weight_of_gradient[gradient] = weight
        wanted, found = self._placements[weight], self._placements[gradient]
        if found == UNDECIDED:
            self._decide(gradient, REPLICATE if wanted == UNDECIDED else wanted)
        elif isinstance(found, StorageShard):
            spec = self._weights[weight]
            wanted_dims, found_dims = ([shard.dim for shard in shards_of(spec, p) or ()] for p in (wanted, found))
            if wanted_dims != found_dims:
                name, nbytes = ("all_to_all", found.scaled(spec.nbytes)) if wanted_dims else ("all_gather", spec.nbytes)
                exchange = op.beside(collective(name, nbytes, self._group), reads=op.writes, writes=op.writes)
                self._edit.before[index].append(exchange)

    def local_trace(self) -> Trace:
        trace, edit, placements = self._trace, self._edit, self._placements
        ops = list(trace.ops)
        if self._tokens:
            self._exchange_tokens(self._tokens, ops)
        ops = [self._local_op(index, op, self._strategy_of_op[index]) for index, op in enumerate(ops)]
        for storage, placement in enumerate(placements):
            if isinstance(placement, StorageShard):
                edit.resize(storage, placement.scaled(trace.storages[storage].nbytes))
        parameters = [p._replace(spec=local_spec(p.spec, placements[p.storage])) for p in trace.parameters]
        weight_bytes = {parameter.storage: parameter.spec.nbytes for parameter in parameters}
        for gradient, weight in self._weight_of_gradient.items():  # one that is gathered needs room for all of it
            if edit.storages[gradient].nbytes < weight_bytes[weight]:
                edit.resize(gradient, weight_bytes[weight])
        local = edit.finish(ops, parameters=parameters)
        if not self._operators_without_rule:
            return local
        warning = (
            f"These ops have no rule for {self._group.axes[0]} parallelism: "
            f"{', '.join(sorted(self._operators_without_rule))}. Every GPU gathers their inputs and runs them whole"
        )
        return replace(local, warnings=(*local.warnings, warning))

    def _exchange_tokens(self, tokens: TokenExchange, ops: list[Op]) -> None:
        for index, (op, strategy) in enumerate(zip(ops, self._strategy_of_op, strict=True)):
            for position in strategy.gathered if strategy else ():
                if is_by_tokens(self._placements[op.reads[position]]) and op.reads[position] not in op.writes:
                    tokens.gather(op.reads[position], index, position)
        tokens.apply(self._edit, ops)

    def _local_op(self, index: int, op: Op, strategy: OpStrategy | None) -> Op:
        if op.kernel.trait == "marker":
            return op
        if strategy is not None and strategy.gathered:
            op = self._with_gathered_inputs(index, op, strategy)
        placements, known = self._placements, len(self._trace.storages)
        operands = [placements[storage] if storage < known else REPLICATE for storage in op.reads + op.writes]
        key = (op.kernel, strategy, *operands)
        kernel = self._kernels.get(key)
        if kernel is None:
            kernel = self._kernels[key] = self._local_kernel(op.kernel, strategy, operands)
        return op if kernel is op.kernel else op.running(kernel)

    def _local_kernel(self, kernel: Kernel, strategy: OpStrategy | None, operands: list[Placement]) -> Kernel:
        if kernel.trait == "view" and None in map(shards_of, kernel.inputs + kernel.outputs, operands):
            return LIFETIME  # only a gathered copy has this view, and whichever op reads it will gather one
        count = len(kernel.inputs)
        wanted = strategy.input_shards if strategy else ((),) * count
        inputs = tuple(map(local_spec, kernel.inputs, operands, wanted))
        outputs = tuple(map(local_spec, kernel.outputs, operands[count:]))
        return self._distinct_kernels.setdefault((kernel, inputs, outputs), local_kernel(kernel, inputs, outputs))

    def _with_gathered_inputs(self, index: int, op: Op, strategy: OpStrategy) -> Op:
        """Return the op reading whole copies of its inputs, which live only as long as it runs."""
        copies, known = {}, len(self._trace.storages)  # later storages are whole already
        for storage in dict.fromkeys(op.reads[p] for p in strategy.gathered if op.reads[p] < known):
            nbytes = self._trace.storages[storage].nbytes
            copy = copies[storage] = self._edit.new_storage(nbytes, "temporary")
            gather = collective("all_gather", nbytes, self._group)
            self._edit.before[index].append(op.beside(gather, reads=(storage,), writes=(copy,), allocates=(copy,)))
        op = op.copy()
        op.reads = tuple(
            copies.get(s, s) if position in strategy.gathered else s for position, s in enumerate(op.reads)
        )
        op.writes = tuple(copies.get(storage, storage) for storage in op.writes)
        op.frees += tuple(copies.values())
        return op
