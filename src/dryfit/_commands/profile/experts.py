"""Counts the parameters that one token of a mixture of experts uses.

Experts are numbered siblings, the slices of a stacked parameter, or the rows of a table. A router that picks k of E
leaves k / E of their parameters active. Where no one op makes that choice, as with a hash, the rows that the experts
multiply tell the share.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from string import digits
from typing import NamedTuple

from dryfit._commands.profile.routing import Choice, Product, Routing, may_route
from dryfit._ir.module_tree import children_of, parameters_under
from dryfit._ir.trace import Trace

_ROUTER_DEPTH = 4  # how many calls may lie around the experts, up to the one that routes: adapters add two
_NEAR_DEPTH = 2


class _Group(NamedTuple):
    """Parameters that may be experts. The slices of a stack are all in one member."""

    module: int
    experts: int
    members: list[set[int]]

    @property
    def parameters(self) -> set[int]:
        return set().union(*self.members)


class _Share(NamedTuple):
    active: float
    choice: Choice | None
    is_sparse: bool  # the experts compute only the rows that are sent to them


def active_parameters(trace: Trace) -> int:
    """Count the active parameters. A model with no experts has all of its parameters active."""
    if not may_route(trace):
        return sum(parameter.spec.numel for parameter in trace.parameters)
    routing = Routing(trace)
    found = [(group, share) for group in _groups(trace, routing) if (share := _share(trace, routing, group))]
    # Beside experts that get only their own rows, those that get all rows are shared ones.
    sparse_choices = {share.choice for _, share in found if share.is_sparse}
    shares = dict(_table_shares(trace, routing))
    for group, share in found:
        if share.is_sparse or share.choice not in sparse_choices:
            shares = dict.fromkeys(group.parameters, share.active) | shares
    # Experts that never ran, such as those for images, are taken to be routed like others of their class.
    of_kind = {trace.modules[g.module].kind: share.active for g, share in found if len(g.members) == 1}
    for module in trace.modules:
        if module.kind in of_kind and routing.first_use.keys().isdisjoint(module.parameters):
            shares |= dict.fromkeys(module.parameters, of_kind[module.kind])
    return round(sum(p.spec.numel * shares.get(number, 1) for number, p in enumerate(trace.parameters)))


def _table_shares(trace: Trace, routing: Routing) -> Iterator[tuple[int, float]]:
    """Yield each table in which a router looks up its picks, as in product-key memories, with the share of its rows."""
    for number, index in routing.first_use.items():
        kernel, calls = trace.ops[index].kernel, routing.calls_at_first_use[number][-_NEAR_DEPTH:]
        if kernel.name == "aten.embedding" and calls:
            choice = next((choice for choice in reversed(routing.choices) if calls[0] < choice.op < index), None)
            if choice and not choice.is_maximum and kernel.inputs[1].shape[-1:] == (choice.picked,):
                yield number, min(choice.picked / kernel.inputs[0].shape[0], 1)


def _groups(trace: Trace, routing: Routing) -> Iterator[_Group]:
    """Yield the groups of each module, parents first."""
    children, held = children_of(trace.modules), parameters_under(trace.modules)
    for index, module in enumerate(trace.modules):
        parts = [(trace.modules[child].name, held[child]) for child in children[index]]
        parts += [(trace.parameters[number].name, {number}) for number in module.parameters]
        siblings = defaultdict(list)
        for name, parameters in parts:
            siblings["" if module.kind == "ModuleDict" else name.rstrip(digits)].append(parameters)
        yield from _stacks(trace, routing, index, held[index])
        yield from (_Group(index, len(members), members) for members in siblings.values() if len(members) > 1)


def _stacks(trace: Trace, routing: Routing, module: int, held: set[int]) -> Iterator[_Group]:
    """Yield a module's own parameters that hold several matrices, with the biases and norms that are stacked alike."""
    stacks = defaultdict(set)
    for number in trace.modules[module].parameters:
        if products := routing.products.get(number):
            spec = trace.parameters[number].spec
            is_flat = len(spec.shape) == 2  # its matrices then lie one below the other
            stacks[spec.numel // max(math.prod(products[0].matrix), 1) if is_flat else spec.shape[0]].add(number)
    for count, stacked in stacks.items():
        if count > 1:
            others = {number: trace.parameters[number].spec.shape for number in held - routing.products.keys()}
            biases = {number for number, shape in others.items() if len(shape) > 1 and shape[0] == count}
            yield _Group(module, count, [stacked | biases])


def _share(trace: Trace, routing: Routing, group: _Group) -> _Share | None:
    """Return how much of a group one token uses, or None if nothing routes tokens to it."""
    used = [number for number in group.parameters if number in routing.first_use]
    if not used:
        return None
    first = min(used, key=routing.first_use.__getitem__)
    ancestors = set(trace.lineage(group.module))
    calls = [op for op in routing.calls_at_first_use[first] if trace.module_of(trace.ops[op]) in ancestors]
    calls = calls[-_ROUTER_DEPTH:]
    if not calls:
        return None
    near = calls[-_NEAR_DEPTH:]
    span = range(near[0], routing.call_ends.get(near[0], len(trace.ops)))
    products = sorted(
        {product for number in used for product in routing.products.get(number, ()) if product.op in span}
    )
    start = products[0].op if products and len(group.members) == 1 else routing.first_use[first]
    of_rows = 1.0
    if products and products[0].gathered_at > span.start:
        of_rows = _share_of_rows(trace, group, products, near)
    is_sparse = of_rows < 1

    choices = [choice for choice in routing.choices if calls[0] < choice.op < start]
    choice = choices[-1] if choices and _picks_from(routing, choices[-1], group, calls, is_sparse) else None
    if choice is None or (choice.is_maximum and is_sparse and len(group.members) == 1):
        active = of_rows
    elif choice.is_maximum:  # a router may take the best, mask it, and take the best again
        call = trace.ops[choice.op].call
        active = sum(other[1:] == choice[1:] and trace.ops[other.op].call == call for other in choices) / choice.options
    else:
        active = choice.picked / choice.options
    return _Share(active, choice, is_sparse) if active < 1 and not _is_chain(trace, group, span) else None


def _picks_from(routing: Routing, choice: Choice, group: _Group, calls: list[int], is_sparse: bool) -> bool:
    """Whether a choice is among these experts, or among these and others that compute nothing."""
    is_scored = any(routing.made_features.get(op) == choice.options for op in range(calls[0], choice.op))
    if choice.options == group.experts:
        return is_scored or choice.op > calls[-_NEAR_DEPTH:][0]
    return is_scored and is_sparse and choice.options > group.experts and choice.op > calls[-_NEAR_DEPTH:][0]


def _share_of_rows(trace: Trace, group: _Group, products: list[Product], calls: list[int]) -> float:
    """Return the experts' multiply-adds, as a share of those that every token through every expert would take."""
    shapes = [shape for op in calls for shape in trace.calls[trace.ops[op].call].input_shapes]
    of_features = [math.prod(shape[:-1]) for shape in shapes if len(shape) > 1 and shape[-1] == products[0].matrix[0]]
    tokens = min(of_features, default=math.prod(shapes[0]) if shapes else 0)  # else they come as ids
    specs = [trace.parameters[number].spec for number in group.parameters]
    rank = max(len(spec.shape) for spec in specs)  # a bias has fewer axes
    dense = tokens * sum(spec.numel for spec in specs if len(spec.shape) == rank)
    return sum(product.multiply_adds for product in products) / dense if dense else 1


def _is_chain(trace: Trace, group: _Group, span: range) -> bool:
    """Whether one member works on what another made, as layers do and experts do not."""
    owners = {trace.parameters[number].storage: member for member, own in enumerate(group.members) for number in own}
    makers: dict[int, int] = {}
    for op in trace.ops[span.start : span.stop]:
        if op.kernel.trait not in ("view", "marker"):
            upstream = {makers[storage] for storage in op.reads if storage in makers}
            members = {owners[storage] for storage in op.reads if storage in owners}
            if members and upstream - members:
                return True
            if members or upstream:
                makers |= dict.fromkeys(op.writes, min(members or upstream))
    return False
