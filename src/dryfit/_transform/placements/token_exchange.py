"""The all-gathers and reduce-scatters of sequence parallelism, and the whole tensors that they fill and empty.

Between the sublayers the hidden state is sharded by tokens. A sublayer gathers it, and scatters its own partial sum.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from dryfit._ir.collectives import collective
from dryfit._ir.kinds import kind_of
from dryfit._ir.module_tree import repeated_blocks
from dryfit._ir.trace import FORWARD_PHASES, LIFETIME, Op, TensorSpec, Trace
from dryfit._transform.editing import Edit, renamed
from dryfit._transform.placements.placement import StorageShard
from dryfit._workload.habits.splitting import SplittingHabits
from dryfit._workload.mesh import Group


@dataclass
class _Gather:
    """One whole copy of a storage, and the inputs of the ops that share it."""

    storage: int
    readers: dict[int, list[int]] = field(default_factory=dict)  # each op, with the positions at which it reads it


class _Scatter(NamedTuple):
    storage: int
    after: int


class TokenExchange:
    """Collects what placing the storages asks for, and then edits the ops."""

    def __init__(self, trace: Trace, group: Group) -> None:
        self._trace, self._group, self._habits = trace, group, SplittingHabits.of(trace.workload)
        blocks = set(repeated_blocks(trace.modules))
        shapes = {call.input_shapes[0] for call in trace.calls if call.module in blocks and call.input_shapes}
        hidden = (shape for shape in sorted(shapes) if len(shape) == 3 and shape[1] >= group.ranks)
        self._length_by_rows = {batch * length: length for batch, length, _ in hidden}
        self._uses: defaultdict[int, list[int]] = defaultdict(list)
        for index, op in enumerate(trace.ops):
            for storage in {*op.reads, *op.writes, *op.allocates, *op.frees}:
                self._uses[storage].append(index)
        self._scatters: list[_Scatter] = []
        self._gathers: list[_Gather] = []
        self._open: dict[int, _Gather] = {}

    @property
    def has_scattered(self) -> bool:
        return bool(self._scatters)

    def shard_for(self, spec: TensorSpec, storage: int) -> StorageShard | None:
        """Return the placement by tokens of a tensor that has a row of features for each token, or else None."""
        width = spec.shape[-1] if spec.shape else 1
        is_plain = width > 1 and spec.strides[-1] == 1 and spec.nbytes == self._trace.storages[storage].nbytes
        length = self._length_by_rows.get(spec.numel // width) if is_plain else None
        return StorageShard(width * spec.item_bytes, length, self._group.ranks, of_tokens=True) if length else None

    def scatter(self, storage: int, after: int) -> None:
        """Note that a partial sum is reduce-scattered after an op. From then on its storage is one rank's slice."""
        self._scatters.append(_Scatter(storage, after))

    def gather(self, storage: int, index: int, position: int) -> None:
        """Note that an op needs the whole of an input. The calls must come in the order of the ops."""
        gather = self._open.get(storage)
        if gather is None or not self._lasts_until(gather, index):
            gather = self._open[storage] = _Gather(storage)
            self._gathers.append(gather)
        gather.readers.setdefault(index, []).append(position)

    def _lasts_until(self, gather: _Gather, index: int) -> bool:
        """Whether a copy serves one more op. Queries, keys and values share one, and DTensor saves it for backward."""
        ops, latest = self._trace.ops, next(reversed(gather.readers))
        is_saved = ops[index].phase == "backward" and not self._habits.regather_inputs
        between = (ops[use] for use in self._uses[gather.storage] if latest < use < index)
        is_changed = any(gather.storage in op.writes and op.kernel.trait != "view" for op in between)
        return (is_saved or ops[index].phase == ops[latest].phase) and not is_changed

    def apply(self, edit: Edit, ops: list[Op]) -> None:
        """Add the collectives to `edit`, and make `ops` use the whole tensors. No storage may be cut to size yet."""
        for scatter in self._scatters:
            self._add_scatter(edit, ops, scatter)
        for gather in self._gathers:
            self._add_gather(edit, ops, gather)

    def _add_scatter(self, edit: Edit, ops: list[Op], scatter: _Scatter) -> None:
        storage, after = scatter
        nbytes = self._trace.storages[storage].nbytes
        whole = edit.new_storage(nbytes, "temporary")
        for use in self._uses[storage]:
            if use <= after:
                ops[use] = renamed(ops[use], {storage: whole})
        kernel, place, own = collective("reduce_scatter", nbytes, self._group), ops[after], (storage,)
        if self._habits.async_tensor_parallel and (product := self._product_before(after)) is not None:
            edit.before[product].append(ops[product].beside(kernel, writes=own, allocates=own, stream="communication"))
            edit.after[after].append(place.beside(LIFETIME, frees=(whole,)))
        else:
            edit.after[after].append(place.beside(kernel, reads=(whole,), writes=own, allocates=own, frees=(whole,)))

    def _product_before(self, index: int) -> int | None:
        """Return the product that an op is, or whose result it adds to another."""
        ops = self._trace.ops
        makers = (index, *(self._uses[storage][0] for storage in ops[index].reads))
        products = (m for m in makers if kind_of(ops[m].kernel) == "matmul" and ops[m].phase == ops[index].phase)
        return max(products, default=None)

    def _add_gather(self, edit: Edit, ops: list[Op], gather: _Gather) -> None:
        storage, (first, *_), last = gather.storage, gather.readers, max(gather.readers)
        nbytes = self._trace.storages[storage].nbytes
        is_saved = ops[first].phase != ops[last].phase
        whole = edit.new_storage(nbytes, "activation" if is_saved else "temporary")
        kernel, place = collective("all_gather", nbytes, self._group), ops[first]
        if self._habits.async_tensor_parallel and kind_of(place.kernel) == "matmul":
            # The product starts on the rank's own slice, and is over no sooner than the gather is.
            started = place.beside(kernel, writes=(storage,), allocates=(whole,), stream="communication")
            edit.before[first].append(started)
            edit.after[first].insert(0, place.beside(LIFETIME, reads=(storage,)))
        else:
            edit.before[first].append(place.beside(kernel, reads=(storage,), writes=(whole,), allocates=(whole,)))
        for index, positions in gather.readers.items():
            op = ops[index] = ops[index].copy()
            op.reads = tuple(whole if position in positions else read for position, read in enumerate(op.reads))
        later = list(self._uses_in_backward(gather)) if is_saved else []
        needs_slice = any(storage in ops[use].reads and ops[use].kernel.trait != "view" for use in later)
        if later and not needs_slice and storage in ops[later[-1]].frees:
            # Only the copy is saved, so it takes over the rest of the slice's life.
            for use in later:
                ops[use] = renamed(ops[use], {storage: whole})
            end = max(use for use in self._uses[storage] if use < later[0])
            edit.after[end].append(ops[end].beside(LIFETIME, frees=(storage,)))
        else:
            edit.after[last].append(ops[last].beside(LIFETIME, frees=(whole,)))

    def _uses_in_backward(self, gather: _Gather) -> Iterator[int]:
        """Yield the ops that name a storage after the phase in which it was gathered."""
        ops, first = self._trace.ops, min(gather.readers)
        own_phases = (ops[first].phase, *FORWARD_PHASES)
        later = [use for use in self._uses[gather.storage] if use > first]
        start = next(use for use in later if ops[use].phase not in own_phases)
        return (use for use in later if use >= start)
