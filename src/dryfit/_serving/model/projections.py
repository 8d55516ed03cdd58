"""Tells from the dataflow how tensor parallelism divides each product, and fuses those that read the same input.

Engines follow Megatron: a branch leaves the stream by a product that is split by its outputs, and comes back by one
that is split by its inputs, whose partial sums are all-reduced. Whatever every rank needs whole is not split: routers,
indexers, the first half of a low-rank pair, and a branch that is too narrow to be worth an all-reduce.
"""

from collections.abc import Collection
from typing import NamedTuple

from dryfit._ir.flops import product_of
from dryfit._ir.trace import Parameter
from dryfit._serving.model.dataflow import Dataflow, Node, having
from dryfit._serving.model.served_model import Attention, Experts, Part, Projection, Split

_PARTS: dict[str, Part] = {"attention": "attention", "index": "attention", "scan": "state", "convolution": "state"}
_NARROW_RATIO = 4  # of the hidden size to a branch's width


class Placement(NamedTuple):
    part: Part
    split: Split
    is_of_indexer: bool = False


class _Fusion(NamedTuple):
    """What products must have in common to be fused."""

    storages: tuple[int, ...]
    inputs: int
    place: Placement
    shares_weight: bool


class Placements:
    """The place of each of a layer's products."""

    def __init__(self, flow: Dataflow, experts: Experts | None) -> None:
        self._stream, self._experts = flow.stream(), experts
        self._hidden_size = flow.hidden_size
        products = having("projection", flow.nodes)
        self._before = {node: node.upstream() for node in products}
        self._after = {node: node.downstream() for node in products}
        self.of: dict[Node, Placement] = {}
        for node in reversed(products):  # a product's place follows from that of its readers
            self.of[node] = self._place(node)

    def leaves_stream(self, node: Node) -> bool:
        return node.reads_input or not self._stream.isdisjoint(node.sources)

    def joins_stream(self, node: Node) -> bool:
        return not self._stream.isdisjoint(self._after[node]) or all(each.is_glue for each in self._after[node])

    def _place(self, node: Node) -> Placement:
        before, after = {each.role for each in self._before[node]}, {each.role for each in self._after[node]}
        readers = [self.of[each] for each in having("projection", self._after[node])]
        leaves, joins = self.leaves_stream(node), self.joins_stream(node)
        if not leaves and (core := next((role for role in ("attention", "scan") if role in before), None)):
            return Placement(_PARTS[core], "inputs")
        if self._is_router(node, after):
            return Placement("router", "none")
        if joins and not leaves:
            part: Part = "state" if "convolution" in before and self._feeds_on_convolution(node) else "mlp"
            return Placement(part, "none" if "experts" in before or self._is_narrow(node) else "inputs")
        if joins:
            return Placement("mlp", "none")
        if "scan" in after:
            return Placement("state", "inputs" if "convolution" in before and not leaves else "outputs")
        inner = [reader for reader in readers if reader.split != "inputs"]
        if after & {"index", "choice"} and "attention" not in after and not inner:
            return Placement("attention", "none", is_of_indexer=True)
        part = "attention" if "attention" in after else readers[0].part if readers else "mlp"
        return Placement(part, "none" if inner or "experts" in after else "outputs")

    def _is_narrow(self, node: Node) -> bool:
        """Return whether this product ends a low-rank branch. A gated MLP is none, however narrow it is."""
        width = product_of(node.op.kernel).k
        made = sum(product_of(each.op.kernel).n for each in having("projection", self._before[node]))
        return _NARROW_RATIO * width < self._hidden_size and made < 2 * width

    def _feeds_on_convolution(self, node: Node) -> bool:
        return not self._stream.issuperset(having("convolution", self._before[node]))

    def _is_router(self, node: Node, after: Collection[str]) -> bool:
        if self._experts is None:
            return False
        picks_tokens = any(
            "index" in {each.role for each in choice.upstream()} for choice in having("choice", self._after[node])
        )
        has_one_score_each = product_of(node.op.kernel).n == self._experts.total and "experts" in after
        has_one_score_each &= self.leaves_stream(node)
        return has_one_score_each or ("choice" in after and not picks_tokens)

    def all_reduces(self) -> int:
        """Count one for each branch. Shared and routed experts add their partial sums first."""
        ends = [place.part for node, place in self.of.items() if place.split == "inputs" and self.joins_stream(node)]
        mlps = ends.count("mlp")
        return len(ends) - mlps + max(mlps, self._experts is not None)


def fused_projections(
    flow: Dataflow, places: Placements, attention: Attention | None, counted: Collection[Parameter]
) -> tuple[Projection, ...]:
    """Return the layer's products as an engine fuses them. `counted` holds the weights that earlier layers hold."""
    projections, kv_outputs = [], _kv_outputs(attention)
    for (_, inputs, place, shares_weight), nodes in _fused(flow, places, counted).items():
        weights = [node.weight for node in nodes if node.weight]
        outputs = sum(weight.spec.numel for weight in weights) // inputs
        names = tuple(weight.name.removesuffix(".weight") for weight in weights)
        own_kv_outputs = 0
        if attention and place == Placement("attention", "outputs") and _fills_cache(flow, nodes):
            queries = attention.heads * attention.key_size
            own_kv_outputs = min(kv_outputs, outputs - queries if outputs > queries else outputs)
            kv_outputs -= own_kv_outputs
        projections.append(Projection(place.part, inputs, outputs, place.split, own_kv_outputs, names, shares_weight))
    return tuple(projections)


def _fused(flow: Dataflow, places: Placements, counted: Collection[Parameter]) -> dict[_Fusion, list[Node]]:
    groups: dict[_Fusion, list[Node]] = {}
    seen: set[Parameter | None] = set(counted)
    for node in having("projection", flow.nodes):
        read = tuple(storage for storage in node.op.reads if storage not in flow.weights)
        fusion = _Fusion(read, product_of(node.op.kernel).k, places.of[node], node.weight in seen)
        groups.setdefault(fusion, []).append(node)
        seen.add(node.weight)
    return groups


def _kv_outputs(attention: Attention | None) -> int:
    if attention is None or attention.latent_size or attention.shares_cache:
        return 0
    return attention.kv_heads * (attention.key_size + attention.value_size)


def _fills_cache(flow: Dataflow, nodes: list[Node]) -> bool:
    return any(flow.is_cache(storage) for node in nodes for each in node.downstream() for storage in each.op.writes)
