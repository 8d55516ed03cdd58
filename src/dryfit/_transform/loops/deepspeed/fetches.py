"""Finds the places in a pass where ZeRO-3's hooks run, and the weights that each needs whole."""

from collections.abc import Container
from typing import NamedTuple

from dryfit._ir.trace import GRADIENT_READY, NO_CALL, Trace

_NEVER_CALLED = ("ModuleList", "ModuleDict")


class Fetch(NamedTuple):
    """The ops, from `first` to `last`, of one module's forward or backward."""

    first: int
    last: int
    weights: list[int]


def fetches_of(trace: Trace, weights: Container[int]) -> list[Fetch]:
    """Return the fetches in order. Modules without weights have theirs too, since each one prefetches."""
    fetches: list[Fetch] = []
    entered: set[tuple[str, int]] = set()
    place, latest = None, None  # the call and phase of the op before, and the number of the latest fetch of weights
    for index, op in enumerate(trace.ops):
        if (op.call, op.phase) != place and op.call != NO_CALL:
            place = op.call, op.phase
            for number in trace.lineage(trace.calls[op.call].module):
                if (op.phase, number) in entered:
                    break
                entered.add((op.phase, number))
                if not (trace.modules[number].parameters or trace.modules[number].kind in _NEVER_CALLED):
                    fetches.append(Fetch(index, index, []))
        is_use = op.kernel.trait != "marker" or op.kernel is GRADIENT_READY
        if not (used := [storage for storage in dict.fromkeys(op.reads) if storage in weights] if is_use else []):
            continue
        if latest is not None:
            first, _, held = fetches[latest]
            new, began = [weight for weight in used if weight not in held], trace.ops[first]
            if began.phase == op.phase and (began.call == op.call or not new):
                fetches[latest] = Fetch(first, index, held + new)
                continue
        latest = len(fetches)
        fetches.append(Fetch(index, index, used))
    return fetches
