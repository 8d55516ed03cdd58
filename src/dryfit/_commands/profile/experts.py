"""Counts the parameters that one token of a mixture of experts uses."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from dryfit._ir.module_tree import children_of, parameters_under
from dryfit._ir.trace import FORWARD_PHASES, Op, Trace

_ROUTER_DEPTH = 3  # the choice is made in the experts' parent, in its router, or in the router's child


def active_parameters(trace: Trace) -> int:
    """Count the active parameters. A router that picks k of E experts leaves k / E of theirs active.

    Experts are E numbered siblings, or parameters stacked along a first axis of E, that are first used after the
    choice. A model with no such choice has all of its parameters active.
    """
    first_use: dict[int, int] = {}
    choices: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
    for index, op in enumerate(trace.ops):
        if op.phase in FORWARD_PHASES:
            for storage in op.reads:
                first_use.setdefault(storage, index)
            if choice := _choice(op):
                choices[op.call, choice[1]].append((index, choice[0]))

    shares: dict[int, float] = {}
    if choices:
        children, held = children_of(trace.modules), parameters_under(trace.modules)
    for (_, options), picks in choices.items():
        index = picks[0][0]
        for module in islice(trace.lineage(trace.module_of(trace.ops[index])), _ROUTER_DEPTH):
            experts = [
                parameter
                for group in _expert_groups(trace, module, options, children, held)
                if all(first_use.get(trace.parameters[p].storage, math.inf) > index for p in group)
                for parameter in group
            ]
            if experts:
                shares |= dict.fromkeys(experts, _experts_per_token(trace, index, picks) / options)
                break
    return round(sum(p.spec.numel * shares.get(number, 1) for number, p in enumerate(trace.parameters)))


def _choice(op: Op) -> tuple[int, int] | None:
    """Return (picked, options) if the op is a top-k or a maximum along an axis, else None."""
    kernel = op.kernel
    if kernel.name not in ("aten.topk", "aten.argmax", "aten.max") or "dim" not in kernel.arguments:
        return None
    shape = kernel.inputs[0].shape
    return (kernel.arguments.get("k", 1), shape[kernel.arguments["dim"]]) if shape else None


def _experts_per_token(trace: Trace, index: int, picks: list[tuple[int, int]]) -> float:
    if trace.ops[index].kernel.name == "aten.topk":
        return picks[0][1]
    # A router may take a maximum several times over. The rows that it sends on tell how many experts it picked.
    tokens = trace.ops[index].kernel.outputs[0].numel
    following = (op.kernel for op in islice(trace.ops, index, None))
    product = next((kernel for kernel in following if kernel.name.endswith("mm")), None)
    return product.inputs[0].shape[0] / tokens if product and product.name != "aten.mm" and tokens else 1


def _expert_groups(
    trace: Trace, module: int, count: int, children: list[list[int]], held: list[set[int]]
) -> Iterator[set[int]]:
    own = trace.modules[module].parameters
    stacked = {p for p in own if len(shape := trace.parameters[p].spec.shape) > 1 and shape[0] == count}
    if any(len(trace.parameters[p].spec.shape) > 2 for p in stacked):
        yield stacked
    kinds = {trace.modules[child].kind for child in children[module]}
    if len(children[module]) == count and len(kinds) == 1 and trace.modules[children[module][0]].name[-1].isdigit():
        yield held[module] - set(own)
        return
    for child in children[module]:
        yield from _expert_groups(trace, child, count, children, held)
