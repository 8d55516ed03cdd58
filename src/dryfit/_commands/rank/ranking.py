"""Compares systems, whether their throughput was measured or predicted."""

import math
from collections.abc import Iterable
from itertools import groupby

from dryfit._base.errors import WorkloadError, suggest
from dryfit._commands.rank.result import ByModel, SortKey, System, overall


def _divided(values: ByModel, divisors: ByModel | float | None) -> ByModel:
    """Divide each model's value by its divisor. The result is None where either is missing or zero."""
    by_model = divisors if isinstance(divisors, dict) else dict.fromkeys(values, divisors)
    return {model: value / d if value and (d := by_model.get(model)) else None for model, value in values.items()}


def cost_of(system: System, by_purchase: bool) -> float | None:
    """Return a system's purchase price, or else its price for an hour."""
    return system.purchase_usd if by_purchase else system.usd_per_hour


def find_system(name: str, systems: list[System]) -> System:
    """Return the system with this name. An exact match wins over one that ignores case and spacing."""
    for matches in (str.__eq__, lambda a, b: a.lower().split() == b.lower().split()):
        if found := next((system for system in systems if matches(system.name, name)), None):
            return found
    raise WorkloadError(f"--baseline: there is no system {name!r}.{suggest(name, (s.name for s in systems))}")


def with_ratios(systems: list[System], baseline: System | None, by_purchase: bool) -> list[System]:
    """Return the systems with throughput per dollar and per watt, scaling efficiency and relative speed filled in."""
    singles = {system.gpu: system.throughput for system in reversed(systems) if system.gpus == 1}

    def ratios(system: System) -> dict[str, ByModel]:
        speed, cost = system.throughput, cost_of(system, by_purchase)
        return {
            "per_dollar": _divided(speed, cost if by_purchase else cost and cost / 3600),
            "per_watt": _divided(speed, system.watts),
            "scaling_efficiency": _divided(_divided(speed, singles.get(system.gpu)), system.gpus),
            "relative_speed": _divided(speed, baseline.throughput if baseline else None),
        }

    return [system.model_copy(update=ratios(system)) for system in systems]


def ranked(systems: Iterable[System], by: SortKey, by_purchase: bool) -> list[System]:
    """Return the systems best first, with those on the Pareto front marked.

    A system is on the Pareto front when no other is as fast and as cheap, and better in one of the two.
    """
    points = [(system, overall(system.throughput), cost_of(system, by_purchase) or math.inf) for system in systems]
    front, fastest = set(), 0.0
    for _, speed, cost in sorted(points, key=lambda point: (point[2], -point[1])):
        if speed > fastest and math.isfinite(cost):
            front.add((speed, cost))
            fastest = speed
    marked = [system.model_copy(update={"pareto": (speed, cost) in front}) for system, speed, cost in points]
    return sorted(marked, key=lambda system: (-overall(getattr(system, by)), -overall(system.throughput)))


def slower_than_fewer(systems: list[System]) -> list[str]:
    """Return a warning for each system that is slower than one with fewer GPUs of the same kind."""
    beaten: dict[int, dict[str, list[str]]] = {}  # by a system's place: the models that each smaller one wins
    places = sorted(range(len(systems)), key=lambda place: (systems[place].gpu, systems[place].gpus))
    for _, of_one_card in groupby(places, lambda place: systems[place].gpu):
        fastest: dict[str, tuple[float, str]] = {}
        for _, of_one_count in groupby(of_one_card, lambda place: systems[place].gpus):
            speeds = [
                (p, model, speed) for p in of_one_count for model, speed in systems[p].throughput.items() if speed
            ]
            for place, model, speed in speeds:
                if model in fastest and speed < fastest[model][0]:
                    beaten.setdefault(place, {}).setdefault(fastest[model][1], []).append(model)
            for place, model, speed in speeds:
                fastest[model] = max(fastest.get(model, (0, "")), (speed, systems[place].name))
    return [
        f"{systems[place].name} is slower {'; '.join(_comparison_text(*winner) for winner in beaten[place].items())}"
        for place in sorted(beaten)
    ]


def _comparison_text(name: str, models: list[str]) -> str:
    return f"than {name} on {', '.join(models)}"
