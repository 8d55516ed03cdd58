"""Compares two traces, whatever numbers they give to their storages, calls and autograd nodes."""

from collections.abc import Iterator
from functools import cache
from itertools import zip_longest
from operator import attrgetter
from typing import Any

from dryfit._ir.trace import HOST, NO_CALL, NO_NODE, Trace


def first_difference(one: Trace, other: Trace) -> tuple[Any, Any] | None:
    """Return the first thing in which two traces differ, as each has it, or None if they record the same run."""
    return next((pair for pair in zip_longest(_canonical(one), _canonical(other)) if pair[0] != pair[1]), None)


def _canonical(trace: Trace) -> Iterator[Any]:
    """Yield all that an estimate can depend on, with things numbered in the order that they first appear."""
    numbers: dict[int, int] = {HOST: HOST}
    in_backward = dict.fromkeys(op.node for op in trace.ops if op.phase == "backward" and op.node != NO_NODE)
    nodes = {node: number for number, node in enumerate(in_backward)}
    signature_of = cache(attrgetter("signature"))

    def numbered(storages: tuple[int, ...]) -> list[int]:
        return [numbers.setdefault(storage, len(numbers)) for storage in storages]

    yield from trace.modules
    yield from ((numbered((storage,)), trace.storages[storage]) for storage in trace.resident)
    yield from ((name, spec, numbered((storage,))) for name, spec, storage in trace.parameters)
    for op in trace.ops:
        place = (op.phase, op.stream, None if op.call == NO_CALL else trace.calls[op.call].module)
        made = (numbered(op.allocates), [trace.storages[storage] for storage in op.allocates])
        reads = sorted(numbered(op.reads)) if op.kernel.trait == "marker" else numbered(op.reads)
        used = (reads, numbered(op.writes), sorted(numbered(op.frees)))
        yield signature_of(op.kernel), place, made, used, nodes.get(op.node)
