"""Folded traces: a trace of a model with most of its identical blocks left out, and how to put them back.

A list of blocks is traced with four periods of its pattern, and a period is usually one block:

    odd blocks   first   template   follower   last
                                  ^ the copies belong here

The first and the last meet the rest of the model, and the two between them meet only their like. Comparing those two,
op by op, shows which storages are a block's own, which it hands to the next, and which all blocks share. That is all
it takes to write out the ops of the missing copies. Where the two differ in any other way, the trace is not foldable.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from dryfit._ir.trace import NO_CALL, Call, Module, Op, Parameter, Trace

KEPT_PERIODS = 4
REPEATS_FACT = "repeats"


class NotFoldable(Exception):
    """The blocks that were traced do not show what the missing ones do."""


class Repeat(NamedTuple):
    """A list of blocks whose template, `period` blocks from index `start`, has `copies` that were not traced."""

    list_name: str
    start: int
    period: int
    copies: int

    @property
    def prefix(self) -> str:
        return f"{self.list_name}." if self.list_name else ""

    def renumbered(self, name: str, periods: int) -> str:
        """Return the name that a block, or something inside it, has so many periods further on."""
        index, dot, rest = name.removeprefix(self.prefix).partition(".")
        return f"{self.prefix}{int(index) + periods * self.period}{dot}{rest}"


def repeats_of(trace: Trace) -> list[Repeat]:
    """Return the lists that were shortened for this trace. A whole trace has none."""
    return [Repeat(*fields) for fields in trace.facts.get(REPEATS_FACT, ())]


def folds_of(trace: Trace) -> list["Fold"]:
    return [Fold(trace, repeat) for repeat in repeats_of(trace)]


def module_multiples(trace: Trace) -> list[int]:
    """Return how many of the whole model's modules each of the trace's stands for."""
    multiples = [1] * len(trace.modules)
    for repeat in repeats_of(trace):
        prefixes = tuple(f"{repeat.prefix}{repeat.start + offset}." for offset in range(repeat.period))
        for index, module in enumerate(trace.modules):
            if f"{module.name}.".startswith(prefixes):
                multiples[index] += repeat.copies
    return multiples


def parameter_counts(trace: Trace) -> tuple[int, int]:
    """Return how many parameters the whole model has, and how many of them are trained."""
    multiples = module_multiples(trace)
    copies = {number: multiples[index] for index, module in enumerate(trace.modules) for number in module.parameters}
    counts = [(own.spec.numel * copies.get(n, 1), own.spec.requires_grad) for n, own in enumerate(trace.parameters)]
    return sum(count for count, _ in counts), sum(count for count, is_trained in counts if is_trained)


def whole_op_count(trace: Trace) -> int:
    """Return about how many ops the whole model's trace has."""
    multiples = module_multiples(trace)
    return sum(multiples[trace.module_of(op)] for op in trace.ops)


def unfolded(trace: Trace) -> Trace:
    """Return the trace of the whole model."""
    for repeat in repeats_of(trace):
        trace = Fold(trace, repeat).unfolded()
    return replace(trace, facts={name: value for name, value in trace.facts.items() if name != REPEATS_FACT})


class _Counterparts:
    """The follower's storage, call or autograd node for each of the template's.

    A pair (a, b) is each block's own. A chain (a, b, c) is handed on: the template takes a and makes b, and the
    follower takes b and makes c. The copies get new numbers, which go into each chain after its first.
    """

    def __init__(self, pairs: Iterable[tuple[int, int]]) -> None:
        self.next: dict[int, int] = {}
        for own, other in pairs:
            if self.next.setdefault(own, other) != other:
                raise NotFoldable
        previous = {other: own for own, other in self.next.items()}
        self.seconds = {own: other for own, other in self.next.items() if own not in previous}  # by each chain's first
        self.firsts = {other: own for own, other in self.seconds.items()}
        is_covered = all(own == other or own in self.seconds or own in self.firsts for own, other in self.next.items())
        if len(previous) < len(self.next) or not is_covered:
            raise NotFoldable

    def check_use_outside(self, numbers: Sequence[int], *, may_grow: bool) -> None:
        """Refuse a use outside the blocks that the copies would have had too, unless `numbers` may list theirs."""
        for number in numbers:
            first = number if number in self.seconds else self.firsts.get(number)
            if first is None:
                continue
            second = self.seconds[first]
            is_handed_in = number == first and second in self.next and second not in numbers
            if not is_handed_in and not (may_grow and first in numbers and second in numbers):
                raise NotFoldable

    def fresh_numbers(self, unused: int, copies: int) -> dict[int, range]:
        """Return the copies' new numbers for each chain, by its first."""
        return {first: range(unused + n * copies, unused + (n + 1) * copies) for n, first in enumerate(self.seconds)}

    def renamings(self, fresh: dict[int, range], copies: int) -> list[dict[int, int]]:
        """Return what the template's numbers become in the template itself, in each copy, and in the follower."""
        renamings: list[dict[int, int]] = [{} for _ in range(copies + 2)]
        for first, second in self.seconds.items():
            chain = [first, *fresh[first], second]
            for renaming, number in zip(renamings, chain, strict=True):
                renaming[first] = number
            if second in self.next:
                for renaming, number in zip(renamings, [*chain[1:], self.next[second]], strict=True):
                    renaming[second] = number
        return renamings


class _BlockVisit(NamedTuple):
    """The ops of the template and of the follower in one pass. Backward reaches the follower first."""

    template: range
    follower: range

    @property
    def both(self) -> range:
        return range(min(self.template.start, self.follower.start), max(self.template.stop, self.follower.stop))


class Fold:
    """One shortened list of a trace, checked to repeat exactly. It raises NotFoldable if it does not."""

    def __init__(self, trace: Trace, repeat: Repeat) -> None:
        self.trace, self.repeat = trace, repeat
        self._periods = [self._period_of(module.name) for module in trace.modules]
        self.template_modules = self._modules_of_period(0)
        self.sweeps = list(self._sweeps())
        pairs = [
            (trace.ops[own], trace.ops[other])
            for sweep in self.sweeps
            for own, other in zip(sweep.template, sweep.follower, strict=True)
        ]
        if len(self.template_modules) != len(self._modules_of_period(1)) or not all(map(_are_alike, pairs)):
            raise NotFoldable
        self._storages = _Counterparts([*self._weight_pairs(), *self._buffer_pairs(), *self._storage_pairs(pairs)])
        self._calls = _Counterparts((own.call, other.call) for own, other in pairs)
        self._nodes = _Counterparts((own.node, other.node) for own, other in pairs)
        self._check_the_rest()

    @property
    def own_storages(self) -> dict[int, int]:
        """The follower's storage for each of the template's. While both are alive, so are those of all copies."""
        return self._storages.seconds

    def _period_of(self, name: str) -> int | None:
        """Return 0 for a module in the template, 1 in the follower, and so on; None outside the list."""
        if not name or not name.startswith(self.repeat.prefix):
            return None
        index = name.removeprefix(self.repeat.prefix).partition(".")[0]
        if not index.isdecimal():
            raise NotFoldable
        return (int(index) - self.repeat.start) // self.repeat.period

    def _modules_of_period(self, period: int) -> range:
        if period not in self._periods:
            raise NotFoldable
        start = self._periods.index(period)
        return range(start, start + self._periods.count(period))

    def _sweeps(self) -> Iterator[_BlockVisit]:
        """Yield the passes through the list. A block's ops run from its first op to the next block's first."""
        period_of_call = [self._periods[call.module] for call in self.trace.calls]
        places = ((period_of_call[op.call], i) for i, op in enumerate(self.trace.ops) if op.call != NO_CALL)
        inside = (place for place in places if place[0] is not None)
        visits = [next(group) for _, group in groupby(inside, lambda place: place[0])]
        periods = [period for period, _ in visits]
        if periods.count(0) != periods.count(1):
            raise NotFoldable
        for number in (number for number, period in enumerate(periods) if period == 0):
            is_forward = periods[max(number - 1, 0) : number + 3] == [-1, 0, 1, 2]
            if not is_forward and periods[max(number - 2, 0) : number + 2] != [2, 1, 0, -1]:
                raise NotFoldable
            neighbour = number + 1 if is_forward else number - 1
            sweep = _BlockVisit(*(range(visits[n][1], visits[n + 1][1]) for n in (number, neighbour)))
            if len(sweep.template) != len(sweep.follower):
                raise NotFoldable
            yield sweep

    @cached_property
    def _template_parameters(self) -> range:
        numbers = [n for index in self.template_modules for n in self.trace.modules[index].parameters]
        return range(min(numbers), max(numbers) + 1) if numbers else range(0)

    def _weight_pairs(self) -> Iterator[tuple[int, int]]:
        """Yield the blocks' parameters, which includes those that no op reads."""
        parameters, count = self.trace.parameters, len(self._template_parameters)
        if not count or self._template_parameters.stop + count > len(parameters):
            raise NotFoldable
        for number in self._template_parameters:
            own, other = parameters[number], parameters[number + count]
            if self._period_of(own.name) != 0 or (self.repeat.renumbered(own.name, 1), own.spec) != other[:2]:
                raise NotFoldable
            yield own.storage, other.storage

    def _buffer_pairs(self) -> Iterator[tuple[int, int]]:
        """Yield the blocks' buffers, which are resident in the order of their modules unless some are shared."""
        buffers = [storage for storage in self.trace.resident if self.trace.storages[storage].role == "buffer"]
        counts = [len(module.tensor_names) - len(module.parameters) for module in self.trace.modules]
        if sum(counts) == len(buffers):
            start, stop = sum(counts[: self.template_modules.start]), sum(counts[: self.template_modules.stop])
            yield from zip(buffers[start:stop], buffers[stop:], strict=False)

    def _storage_pairs(self, pairs: list[tuple[Op, Op]]) -> Iterator[tuple[int, int]]:
        for own, other in pairs:
            yield from zip(
                own.reads + own.writes + own.allocates, other.reads + other.writes + other.allocates, strict=True
            )
            yield from zip(sorted(own.frees), sorted(other.frees), strict=True)  # their order means nothing

    def _check_the_rest(self) -> None:
        storages, ops = self._storages, self.trace.ops
        if any(self.trace.storages[own] != self.trace.storages[other] for own, other in storages.next.items()):
            raise NotFoldable
        for stretch in self.stretches_outside():
            for op in ops[stretch.start : stretch.stop]:
                storages.check_use_outside(op.reads, may_grow=op.kernel.trait == "marker")
                storages.check_use_outside(op.allocates, may_grow=op.kernel.trait == "marker")
                storages.check_use_outside(op.writes, may_grow=False)
                storages.check_use_outside(op.frees, may_grow=True)

    def stretches_outside(self) -> list[range]:
        """Return the ops before, between and after the sweeps."""
        edges = [
            0,
            *(edge for sweep in self.sweeps for edge in (sweep.both.start, sweep.both.stop)),
            len(self.trace.ops),
        ]
        return [range(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]

    def unfolded(self) -> Trace:
        """Return the trace with this list's copies put back."""
        trace, copies = self.trace, self.repeat.copies
        fresh = self._storages.fresh_numbers(len(trace.storages), copies)
        storage_names = self._storages.renamings(fresh, copies)
        call_names = self._calls.renamings(self._calls.fresh_numbers(len(trace.calls), copies), copies)
        unused_node = max(op.node for op in trace.ops) + 1
        node_names = self._nodes.renamings(self._nodes.fresh_numbers(unused_node, copies), copies)
        renamings = list(zip(storage_names, call_names, node_names, strict=True))

        ops: list[Op] = []
        for stretch, sweep in zip(self.stretches_outside(), [*self.sweeps, None], strict=True):
            ops += (self._listing_copies(op, fresh) for op in trace.ops[stretch.start : stretch.stop])
            if sweep is not None:
                template = trace.ops[sweep.template.start : sweep.template.stop]
                for renaming in renamings if sweep.template.start < sweep.follower.start else renamings[::-1]:
                    ops += _renamed(template, *renaming)

        calls = [call._replace(module=self._module_number(call.module)) for call in trace.calls]
        for first in self._calls.seconds:
            module, *shapes = trace.calls[first]
            size = len(self.template_modules)
            calls += (Call(module + copy * size, *shapes) for copy in range(1, copies + 1))
        return replace(
            trace,
            ops=ops,
            storages=trace.storages + [trace.storages[first] for first in fresh for _ in range(copies)],
            resident=self._with_copies(trace.resident, fresh),
            parameters=self._parameters(storage_names),
            modules=self._modules(),
            calls=calls,
        )

    def _listing_copies(self, op: Op, fresh: dict[int, range]) -> Op:
        if fresh.keys().isdisjoint(op.reads + op.allocates + op.frees):
            return op
        copy = op.copy()
        copy.reads, copy.allocates, copy.frees = (
            self._with_copies(s, fresh) for s in (op.reads, op.allocates, op.frees)
        )
        return copy

    def _with_copies(self, storages: tuple[int, ...], fresh: dict[int, range]) -> tuple[int, ...]:
        """Add the copies' storages, block by block, after each run of the template's."""
        listed, result = set(storages), list[int]()
        for is_repeated, group in groupby(storages, lambda storage: self.own_storages.get(storage) in listed):
            run = list(group)
            result += run
            if is_repeated:
                result += (storage for copy in zip(*(fresh[own] for own in run), strict=True) for storage in copy)
        return tuple(result)

    def _module_number(self, number: int) -> int:
        added = self.repeat.copies * len(self.template_modules)
        return number + added if number >= self.template_modules.stop else number

    def _final_name(self, name: str) -> str:
        return self.repeat.renumbered(name, self.repeat.copies) if (self._period_of(name) or 0) > 0 else name

    def _parameters(self, storage_names: list[dict[int, int]]) -> list[Parameter]:
        listed, span = self.trace.parameters, self._template_parameters
        copies = [
            Parameter(self.repeat.renumbered(name, copy), spec, storage_names[copy][storage])
            for copy in range(1, self.repeat.copies + 1)
            for name, spec, storage in listed[span.start : span.stop]
        ]
        later = [parameter._replace(name=self._final_name(parameter.name)) for parameter in listed[span.stop :]]
        return listed[: span.stop] + copies + later

    def _modules(self) -> list[Module]:
        span, own_parameters = self.template_modules, self._template_parameters
        added = self.repeat.copies * len(own_parameters)
        kept = [
            module._replace(
                name=self._final_name(module.name),
                parent=self._module_number(module.parent),
                parameters=tuple(n + added if n >= own_parameters.stop else n for n in module.parameters),
            )
            for module in self.trace.modules
        ]
        copies = [
            Module(
                self.repeat.renumbered(name, copy),
                kind,
                parent + copy * len(span) if parent in span else parent,
                tuple(number + copy * len(own_parameters) for number in parameters),
                tensor_names,
            )
            for copy in range(1, self.repeat.copies + 1)
            for name, kind, parent, parameters, tensor_names in self.trace.modules[span.start : span.stop]
        ]
        return kept[: span.stop] + copies + kept[span.stop :]


def _are_alike(pair: tuple[Op, Op]) -> bool:
    own, other = pair
    counts = [(len(op.reads), len(op.writes), len(op.allocates), len(op.frees)) for op in pair]
    is_same_call = own.kernel is other.kernel or own.kernel.signature == other.kernel.signature
    return is_same_call and (own.phase, own.stream, counts[0]) == (other.phase, other.stream, counts[1])


def _renamed(ops: list[Op], storages: dict[int, int], calls: dict[int, int], nodes: dict[int, int]) -> list[Op]:
    name = storages.get
    return [
        Op(
            op.kernel,
            op.phase,
            calls.get(op.call, op.call),
            op.reads and tuple(map(name, op.reads, op.reads)),
            op.writes and tuple(map(name, op.writes, op.writes)),
            op.allocates and tuple(map(name, op.allocates, op.allocates)),
            op.frees and tuple(map(name, op.frees, op.frees)),
            nodes.get(op.node, op.node),
            op.stream,
        )
        for op in ops
    ]
