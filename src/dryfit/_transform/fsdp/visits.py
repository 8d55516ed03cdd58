"""Finds the stretches of a pass for which each of FSDP's units must have its weights whole."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from dryfit._ir.module_tree import ROOT
from dryfit._ir.sharding_units import Units
from dryfit._ir.trace import BACKWARD_PHASES, NO_CALL, Trace


class Visit(NamedTuple):
    """A stretch of ops for which a unit's weights must be whole. The next visit's gather starts with it."""

    unit: int
    first: int
    last: int
    gathers: bool = True  # or else the weights are still whole from forward


def visits_of(trace: Trace, units: Units, held: Container[int]) -> list[Visit]:
    """Return the visits in the order in which they begin."""
    end, is_training = len(trace.ops) - 1, trace.workload.mode == "train"
    places = [
        (unit, "backward" if op.phase in BACKWARD_PHASES else op.phase, index)
        for index, op in enumerate(trace.ops)
        if op.call != NO_CALL and (unit := units.of_module[trace.module_of(op)]) != ROOT and unit in held
    ]
    stretches = list(_stretches(place for place in places if place[0] not in units.batch_norms))
    if units.batch_norms:  # they do not interrupt the block around them
        stretches += (stretch for stretch in _stretches(places) if stretch.unit in units.batch_norms)
    by_unit: defaultdict[int, list[Visit]] = defaultdict(list)
    for stretch in stretches:
        by_unit[stretch.unit].append(stretch)

    visits = [Visit(ROOT, 0, end)] if ROOT in held else []
    for unit, own in by_unit.items():
        backward = [stretch for stretch in own if trace.ops[stretch.first].phase in BACKWARD_PHASES]
        stays = trace.workload.keep_gathered or units.stays_gathered(unit)
        # torch frees a unit once its first input has a gradient. Token ids get none, so their unit stays to the end.
        if unit == units.embedding and is_training and not stays:  # backward prefetches it even if it is frozen
            visits += [*own[: len(own) - len(backward)], Visit(unit, backward[0].first if backward else end, end)]
        elif not stays:
            visits += own
        elif not is_training:  # no backward ever frees it
            visits.append(Visit(unit, 0, end))
        else:
            is_freed_early = bool(backward) and len(own) - len(backward) == 1  # a tied head begins with the ids
            visits.append(
                Visit(unit, own[0].first, own[-1].last if is_freed_early and unit != units.embedding else end)
            )
            visits += (stretch._replace(gathers=False) for stretch in backward[:1])
    return sorted(visits, key=lambda visit: visit.first)


def _stretches(places: Iterable[tuple[int, str, int]]) -> Iterator[Visit]:
    """Yield a visit for each run of ops that have the same unit and phase."""
    for (unit, _), group in groupby(places, lambda place: place[:2]):
        indices = [index for _, _, index in group]
        yield Visit(unit, indices[0], indices[-1])
