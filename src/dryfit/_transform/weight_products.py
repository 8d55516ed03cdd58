"""Finds the matrix products that multiply by a weight: the linear layers, whatever class holds them."""

from typing import NamedTuple

from dryfit._ir.flops import factor_positions
from dryfit._ir.trace import FORWARD_PHASES, Trace

_COPIES = ("aten._to_copy", "aten.clone")


class WeightProduct(NamedTuple):
    parameter: int
    weight_position: int  # among the op's inputs
    activation_position: int


class WeightUses(NamedTuple):
    products: dict[int, WeightProduct]  # by op
    copies: dict[int, int]  # storages that hold a cast of a parameter, or the experts picked from it
    tables: set[int]  # parameters that are embedding tables
    heads: set[int]  # parameters that map back onto a table's rows


def is_router(name: str) -> bool:
    """Return whether a module or a weight is the one that picks each token's experts."""
    return not {"gate", "router"}.isdisjoint(name.split(".")[-2:])


def weight_uses(trace: Trace) -> WeightUses:
    """Return which ops are linear layers, and which parameters are embedding tables or output heads."""
    own = {parameter.storage: number for number, parameter in enumerate(trace.parameters)}
    uses = WeightUses({}, {}, set(), set())
    for index, op in enumerate(trace.ops):
        name = op.kernel.name
        if op.reads and op.reads[0] in own:
            parameter = own[op.reads[0]]
            picks_experts = name == "aten.index" and len(op.kernel.inputs[0].shape) == 3
            if op.allocates and (name in _COPIES or picks_experts):
                uses.copies[op.allocates[0]] = parameter
            elif name == "aten.embedding":
                uses.tables.add(parameter)
        # A product that only takes time, as in a ring of eager attention, reads nothing.
        if op.kernel.trait == "other" and op.reads and (factors := factor_positions(op.kernel)):
            for weight, activation in (factors[::-1], factors):
                held = own.get(op.reads[weight], uses.copies.get(op.reads[weight]))
                if held is not None and len(trace.parameters[held].spec.shape) > 1:
                    uses.products[index] = WeightProduct(held, weight, activation)
                    break
    used = [product.parameter for index, product in uses.products.items() if trace.ops[index].phase in FORWARD_PHASES]
    uses.heads.update(uses.tables.intersection(used))
    if used and any(
        trace.parameters[table].spec.shape == trace.parameters[used[-1]].spec.shape for table in uses.tables
    ):
        uses.heads.add(used[-1])
    return uses
