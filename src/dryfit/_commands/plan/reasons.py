"""Explains a plan in words: why the best set-up won, why others did not, and what the search left open."""

import math

import numpy as np

from dryfit._commands.plan.candidates import COST
from dryfit._commands.plan.queries import Queries
from dryfit._commands.plan.result import Plan, SetUp
from dryfit._commands.plan.search import Query, Search
from dryfit._results.speed import Speed

_NOT_REACHED = "The search's budget ended before it found a set-up for it; --exact goes on"
_WORDS = {"cost": ("cheapest", "costs"), "time": ("fastest", "takes"), "energy": ("least power-hungry", "uses")}
_NOTED_SHARE = 0.05
_NOTED_GAIN = 1.3
_LEAST_NOTED_GAP, _LARGEST_NOTED_GAP = 0.005, 0.25  # a larger gap says more of the bounds than of the plan


def _measure(plan: Plan, set_up: SetUp) -> float:
    if plan.by == "energy":
        return set_up.joules_per_sample
    return (plan.by == "cost" and set_up.usd_per_million_samples) or 1 / set_up.samples_per_second


def why_it_won(plan: Plan, speed: Speed) -> list[str]:
    best = plan.plans[0]
    superlative, verb = _WORDS["time" if plan.by == "cost" and not best.usd_per_hour else plan.by]
    limits = " within the limits" if plan.budget_usd or plan.deadline_hours else ""
    gap = plan.optimality_gap or 0
    proof = " that the search found" if gap >= _LEAST_NOTED_GAP else ""
    proof += f"; none can be over {gap:.0%} better" if _LEAST_NOTED_GAP <= gap <= _LARGEST_NOTED_GAP else ""
    lines = [f"Of {plan.set_ups_searched:,} set-ups it is the {superlative}{limits}{proof}"]
    shares = {bound: seconds / speed.step_seconds for bound, seconds in speed.seconds_by_bound.items()}
    waits = {"waiting for other GPUs": shares["communication"], "waiting for the host": shares["host"]}
    lost = "".join(
        f", and spends {share:.0%} of its time {what}" for what, share in waits.items() if share > _NOTED_SHARE
    )
    lines.append(f"It keeps its GPUs at {speed.mfu:.0%} of their peak rate{lost}")
    if len(plan.plans) > 1:
        rival = plan.plans[1]
        line = f"The next, {rival.machine}, {verb} {_measure(plan, rival) / _measure(plan, best) - 1:.0%} more"
        if plan.by == "cost" and rival.usd_per_hour and best.usd_per_hour:
            price, work = (
                (getattr(rival, name) / rival.gpus) / (getattr(best, name) / best.gpus)
                for name in ("usd_per_hour", "samples_per_second")
            )
            line += f": each of its GPUs has {price:.2g} times the price and does {work:.2g} times the work"
        lines.append(line)
    if plan.by == "cost" and best.usd_per_hour:
        affordable = (s for s in plan.front if (s.usd or 0) <= (plan.budget_usd or math.inf))
        quick = next((s for s in affordable if _measure(plan, s) <= (1 + _NOTED_SHARE) * _measure(plan, best)), best)
        if (gain := quick.samples_per_second / best.samples_per_second) > _NOTED_GAIN:
            more = _measure(plan, quick) / _measure(plan, best) - 1
            price = f"{more:.0%} more" if more >= 0.005 else "the same money"
            lines.append(f"For {price}, {quick.machine} is {gain:,.1f} times as fast")
    if near := [set_up.machine for set_up in plan.plans[1:] if set_up.within_error]:
        listed = ", ".join(near[:4]) + (f" and {len(near) - 4} more" if len(near) > 4 else "")
        lines.append(f"{listed} {'is' if len(near) == 1 else 'are'} within its error, and may do as well in a real run")
    if (simplest := plan.simplest) and simplest.flags != best.flags:
        more = _measure(plan, simplest) / _measure(plan, best) - 1
        lines.append(
            f"The simplest within its error is {simplest.machine} with {simplest.method}, which {verb} {more:.0%} more"
        )
    elif near:
        lines.append("None of those is simpler to run")
    return lines


def why_none(plan: Plan, search: Search) -> list[str]:
    if plan.cheapest and plan.fastest and plan.samples:
        in_time = [s for s in plan.front if (s.hours or 0) <= (plan.deadline_hours or math.inf)]
        nearest, limit = (in_time[-1], "budget") if in_time else (plan.fastest, "deadline")
        cost = f" and costs ${nearest.usd:,.2f}" if nearest.usd else ""
        return [f"Nothing meets the {limit}. The nearest, {nearest.machine}, takes {nearest.hours:,.3g} hours{cost}"]
    candidates, everything = search.candidates, np.arange(len(search.fits))
    fullness = {
        row: footprint.peak_reserved_bytes / candidates.limit_bytes[row] for row, footprint in search.footprints.items()
    }
    runnable = [row for row in everything[candidates.can_run].tolist() if not search.failure(row)]
    if not runnable:
        return ["No set-up can run the job"]
    row = min(fullness or runnable, key=lambda row: fullness.get(row, candidates.guessed_fullness[row]))
    machine, strategy = candidates.machines[row], candidates.strategies[row]
    method = [strategy.mesh.spelled(), "checkpointing" if strategy.checkpointing else None, f"batch {strategy.batch}"]
    verdict = "Nothing that the search tried fits" if len(search.possible_rows(everything)) else "Nothing fits"
    line = f"{verdict}. The nearest is {machine.gpus}x {machine.gpu.id} with {' '.join(filter(None, method))}"
    return [f"{line}, which needs {fullness[row]:.2f} times the memory that it has" if fullness else line]


def why_not(search: Search, query: Query) -> str:
    """Return why a card has no row in the plan."""
    job, rows, possible = search.job, query.rows.tolist(), search.possible_rows(query.rows)
    if len(search.open_rows(query)):
        return _NOT_REACHED
    if len(possible):
        if search.least(possible)[COST].min() > query.most_usd:
            return "It costs more than the budget"
        return "It cannot meet the deadline within the budget" if job.budget_usd else "It cannot meet the deadline"
    if all(map(search.failure, rows)):
        return str(search.failure(rows[0]))
    most_gpus = int(search.candidates.gpus[query.rows].max())
    if any(row in search.footprints for row in rows):
        return f"It does not fit on {most_gpus} with memory to spare"
    return f"It does not fit on {most_gpus}, the most that were tried"


def unproved(search: Search, queries: Queries) -> list[str]:
    """Return a note if the search's budget ended while some card's row might still be bettered."""
    if any(search.best(query) is not None and search.gap(query) for query in queries.cards.values()):
        return ["The search's budget ended, so a card may have a better set-up than its row; --exact proves each"]
    return []


def risks(plan: Plan) -> list[str]:
    """Return warnings about cards that the search did not reach, and about limits that the best plan may pass."""
    warnings = []
    if missing := sum(card.reason == _NOT_REACHED for card in plan.ruled_out):
        warnings.append(
            f"The search's budget ended with no row for {missing} of the cards; --exact or --gpu gives them"
        )
    if not plan.plans:
        return warnings
    best = plan.plans[0]
    if plan.budget_usd and (best.usd_high or 0) > plan.budget_usd:
        warnings.append(f"The slow end of its range costs ${best.usd_high:,.2f}, which is over the budget")
    if plan.deadline_hours and (best.hours_high or 0) > plan.deadline_hours:
        warnings.append(f"The slow end of its range takes {best.hours_high:,.3g} hours, which is past the deadline")
    return warnings
