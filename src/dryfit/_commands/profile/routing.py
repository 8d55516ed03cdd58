"""Reads from a forward pass what tells of routing: the choices that it makes, and the rows that meet each weight."""

from collections import defaultdict
from typing import NamedTuple

from dryfit._ir.flops import factor_positions, matrix_flops
from dryfit._ir.kinds import kind_of
from dryfit._ir.trace import ENTER, EXIT, FORWARD_PHASES, Kernel, Op, Trace

_RANKINGS = ("aten.topk", "aten.sort", "aten.multinomial")
_MAXIMA = ("aten.argmax", "aten.argmin", "aten.max", "aten.min")
_NEVER = -1


class Choice(NamedTuple):
    """An op that picks some of the options along an axis of scores."""

    op: int
    picked: int
    options: int
    is_maximum: bool


class Product(NamedTuple):
    """A matrix product of activations and a weight, which may be a slice or a cast, or have an adapter added."""

    op: int
    multiply_adds: int
    matrix: tuple[int, int]  # the features that go in and come out
    gathered_at: int  # the op that last picked its rows or its weights, if no other product lies between


class Routing:
    """Ops are named by their indices, and parameters by their numbers."""

    def __init__(self, trace: Trace) -> None:
        self.choices: list[Choice] = []
        self.products: defaultdict[int, list[Product]] = defaultdict(list)
        self.first_use: dict[int, int] = {}
        self.calls_at_first_use: dict[int, tuple[int, ...]] = {}  # the ops that began them, the outermost first
        self.call_ends: dict[int, int] = {}
        self.made_features: dict[int, int] = {}  # by each product
        self._trace = trace
        self._numbers = {parameter.storage: number for number, parameter in enumerate(trace.parameters)}
        self._weights = {storage: frozenset({number}) for storage, number in self._numbers.items()}
        self._gathered_at: dict[int, int] = {}
        self._readers: dict[int, list[Kernel]] = {}  # of each choice's indices
        self._read()

    def _read(self) -> None:
        calls: tuple[int, ...] = ()
        choosers = []
        for index, op in enumerate(self._trace.ops):
            if op.phase not in FORWARD_PHASES:
                continue
            if op.kernel is ENTER:
                calls += (index,)
            elif op.kernel is EXIT and calls:
                self.call_ends[calls[-1]], calls = index, calls[:-1]
            elif op.kernel.trait != "marker":
                for storage in op.reads:
                    if storage in self._readers:
                        self._readers[storage].append(op.kernel)
                if op.kernel.trait != "view":
                    self._follow(index, op, calls)
                if _may_choose(op.kernel):
                    self._readers[op.writes[-1]] = []
                    choosers.append((index, op))
        self.choices = [choice for index, op in choosers if (choice := self._choice(index, op))]

    def _follow(self, index: int, op: Op, calls: tuple[int, ...]) -> None:
        kernel, weights = op.kernel, self._weights
        for storage in op.reads:
            if (number := self._numbers.get(storage)) is not None and number not in self.first_use:
                self.first_use[number], self.calls_at_first_use[number] = index, calls
        floats = [storage for storage, spec in zip(op.reads, kernel.inputs, strict=False) if spec.is_float]
        gathers = kind_of(kernel) == "gather"
        gathered_at = max((self._gathered_at.get(storage, _NEVER) for storage in floats), default=_NEVER)
        if _picks_rows(kernel):
            gathered_at = index
        if floats and all(storage in weights for storage in floats):
            if not gathers or len(kernel.inputs[0].shape) > 2:  # the rows of a table are activations
                weights |= dict.fromkeys(op.allocates, frozenset().union(*(weights[storage] for storage in floats)))
        elif factors := factor_positions(kernel):
            for position in factors:
                if op.reads[position] in weights and len(shape := kernel.inputs[position].shape) > 1:
                    matrix = (shape[-2], shape[-1]) if position == factors[1] else (shape[-1], shape[-2])
                    self.made_features[index] = matrix[1]
                    for number in weights[op.reads[position]]:
                        self.products[number].append(
                            Product(index, (matrix_flops(kernel) or 0) // 2, matrix, gathered_at)
                        )
                    gathered_at = _NEVER
        self._gathered_at |= dict.fromkeys(op.writes, gathered_at)

    def _choice(self, index: int, op: Op) -> Choice | None:
        kernel, readers = op.kernel, self._readers[op.writes[-1]]
        axis = kernel.arguments.get("dim", -1) % len(kernel.inputs[0].shape)
        options, indices = kernel.inputs[0].shape[axis], kernel.outputs[-1].shape
        if kernel.name in _MAXIMA:  # one whose indices go unread only steadies a softmax
            return Choice(index, 1, options, is_maximum=True) if readers else None
        # A router may rank more than it keeps, and cut the ranking short.
        of_whole = [reader for reader in readers if any(spec.shape == indices for spec in reader.inputs)]
        is_cut = len(of_whole) == 1 and of_whole[0].name == "aten.slice"
        picked = (of_whole[0].outputs[0].shape if is_cut else indices)[axis]
        is_choice = picked < options or (kernel.name != "aten.sort" and options > 0)
        return Choice(index, picked, options, is_maximum=False) if is_choice else None


def may_route(trace: Trace) -> bool:
    """Whether any op chooses among scores or picks rows. Without one, every token meets every weight."""
    return any(_may_choose(kernel) or _picks_rows(kernel) for kernel in {op.kernel for op in trace.ops})


def _picks_rows(kernel: Kernel) -> bool:
    return (kind_of(kernel) == "gather" and kernel.name != "aten.embedding") or "offs" in kernel.input_names


def _may_choose(kernel: Kernel) -> bool:
    is_along_axis = kernel.name in _RANKINGS or (kernel.name in _MAXIMA and "dim" in kernel.arguments)
    return is_along_axis and kernel.inputs[0].is_float and bool(kernel.inputs[0].shape)
