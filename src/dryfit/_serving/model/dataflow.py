"""One decode step of one layer, as a graph of the ops that work on the token.

An anchor is an op that an engine runs as a kernel of its own, or as the core of one: a product, attention, a scan, a
top-k. All other ops are glue, which the engine fuses. The stream is the residual: all that glue alone makes of the
layer's input.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from dryfit._ir.experts import is_expert_stack
from dryfit._ir.flops import factor_positions
from dryfit._ir.kinds import kind_of
from dryfit._ir.trace import HOST, Op, Parameter, TensorSpec, Trace
from dryfit._serving.model.unreadable import Unreadable

# A "mixing" is a product of two activations. It is glue, unless it turns out to be a part of attention or of a scan.
Role = Literal["glue", "convolution", "mixing", "projection", "experts", "attention", "index", "scan", "choice"]
_GLUE = ("glue", "convolution", "mixing")


@dataclass(eq=False)
class Node:
    op: Op
    role: Role
    sources: list["Node"]
    reads_input: bool  # the layer's own
    reads_cache: bool
    weight: Parameter | None = None  # that it multiplies by
    readers: list["Node"] = field(default_factory=list)

    @property
    def is_glue(self) -> bool:
        return self.role in _GLUE

    def upstream(self) -> list["Node"]:
        """Return the glue before this op, and the anchors at which that begins."""
        return _through_glue(self, backwards=True)

    def with_upstream(self) -> list["Node"]:
        """Return this op and the glue before it."""
        return [self, *(node for node in self.upstream() if node.is_glue)]

    def downstream(self) -> list["Node"]:
        """Return the glue after this op, and the anchors at which that ends."""
        return _through_glue(self, backwards=False)


def _through_glue(start: Node, *, backwards: bool) -> list[Node]:
    found: dict[Node, None] = {}
    pending = [start]
    while pending:
        node = pending.pop()
        for neighbour in node.sources if backwards else node.readers:
            if neighbour not in found:
                found[neighbour] = None
                pending += [neighbour] if neighbour.is_glue else []
    return list(found)


def having(role: Role, nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.role == role]


def looks_up(op: Op) -> bool:
    return op.kernel.name == "aten.embedding"


def operands(op: Op) -> Iterator[tuple[int, TensorSpec]]:
    return zip(op.reads, op.kernel.inputs, strict=False)


class Dataflow:
    """The graph of some ops. Work on positions, masks and weights alone is left out: an engine does none of it."""

    def __init__(self, trace: Trace, ops: Sequence[Op], hidden_size: int) -> None:
        self.trace, self.hidden_size = trace, hidden_size
        self.batch = trace.workload.micro_batch
        self.nodes: list[Node] = []
        self.weights = {parameter.storage: parameter for parameter in trace.parameters}  # and what is made of one
        self._writers: dict[int, Node] = {}
        self._made_here: set[int] = set()
        for op in ops:
            if kind_of(op.kernel) not in ("free", "fill", "sync"):
                self._add(op)
            self._made_here.update(op.allocates)

    def is_cache(self, storage: int) -> bool:
        return storage != HOST and self.trace.storages[storage].role == "cache"

    def stream(self) -> set[Node]:
        found: set[Node] = set()
        for node in self.nodes:
            if node.is_glue and (node.reads_input or not found.isdisjoint(node.sources)):
                found.add(node)
        return found

    def in_order(self, nodes: Iterable[Node]) -> list[Node]:
        wanted = set(nodes)
        return [node for node in self.nodes if node in wanted]

    def cache_reads(self, nodes: Iterable[Node]) -> dict[int, TensorSpec]:
        """Return the cache tensors that these ops read, each in its largest view."""
        read = (operand for node in nodes for operand in operands(node.op))
        caches = [(storage, spec) for storage, spec in read if self.is_cache(storage) and spec.is_float and spec.shape]
        return dict(sorted(caches, key=lambda cache: cache[1].nbytes))

    def caches_multiplied(self, product: Node) -> dict[int, TensorSpec]:
        """Return the cache tensors that a product's factors are made of, other than by a convolution."""
        before = product.with_upstream()
        convolving = {each for node in having("convolution", before) for each in node.with_upstream()}
        return self.cache_reads(node for node in before if node not in convolving)

    def module_name(self, node: Node) -> str:
        return self.trace.module_name(node.op)

    def _add(self, op: Op) -> None:
        sources = list(dict.fromkeys(self._writers[storage] for storage in op.reads if storage in self._writers))
        reads_input = any(self._is_input(storage, spec) for storage, spec in operands(op))
        reads_cache = any(self.is_cache(storage) and spec.is_float and spec.shape for storage, spec in operands(op))
        weights = [self.weights[storage] for storage in op.reads if storage in self.weights]
        is_on_token = bool(sources or reads_input or reads_cache or looks_up(op) or factor_positions(op.kernel))
        picks_experts = kind_of(op.kernel) == "gather" and len(weights) == 1 and len(weights[0].spec.shape) == 3
        if weights and (picks_experts or not is_on_token):
            self.weights |= dict.fromkeys(op.allocates, max(weights, key=lambda weight: weight.spec.numel))
        if not is_on_token:
            return
        role, weight = self._role(op)
        node = Node(op, role, sources, reads_input, reads_cache, weight)
        for source in sources:
            source.readers.append(node)
        self.nodes.append(node)
        self._writers |= dict.fromkeys(set(op.writes) - {HOST}, node)

    def _is_input(self, storage: int, spec: TensorSpec) -> bool:
        if storage == HOST or storage in self._made_here or not (spec.is_float and spec.shape):
            return False
        is_activation = self.trace.storages[storage].role not in ("weight", "buffer", "cache")
        return is_activation and spec.shape[-1] % self.hidden_size == 0

    def _role(self, op: Op) -> tuple[Role, Parameter | None]:
        kernel, kind = op.kernel, kind_of(op.kernel)
        if positions := factor_positions(kernel):
            for position in reversed(positions):
                if (weight := self.weights.get(op.reads[position])) and len(weight.spec.shape) > 1:
                    return _product_role(weight, kernel.inputs[position]), weight
            return "mixing", None
        if kind == "convolution" or kernel.name.startswith("dryfit.causal_conv"):
            return "convolution", None
        if kind in ("attention", "scan"):
            return kind, None
        if kind in ("unknown", "matmul", "rnn", "communication"):
            raise Unreadable(f"{self.trace.module_name(op)} runs {kernel.name}, for which no engine's kernel is known")
        return "choice" if kind == "sort" else "glue", None


def _product_role(weight: Parameter, factor: TensorSpec) -> Role:
    if is_expert_stack(weight):
        return "experts"
    if factor.numel < weight.spec.numel or "experts" in weight.name.split("."):
        raise Unreadable(f"it routes tokens to {weight.name} in a way that engines' kernels for experts do not")
    return "projection"
