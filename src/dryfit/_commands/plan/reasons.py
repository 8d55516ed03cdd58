"""A plan in words."""

import math

from dryfit._commands.plan.outcomes import Outcome
from dryfit._commands.plan.result import Plan, SetUp
from dryfit._commands.plan.search import Search

_WORDS = {"cost": ("cheapest", "costs"), "time": ("fastest", "takes"), "energy": ("least power-hungry", "uses")}
_NOTED_SHARE = 0.05
_NOTED_GAIN = 1.3


def _measure(plan: Plan, set_up: SetUp) -> float:
    if plan.by == "energy":
        return set_up.joules_per_sample
    return (plan.by == "cost" and set_up.usd_per_million_samples) or 1 / set_up.samples_per_second


def why_it_won(plan: Plan, outcome: Outcome | None) -> list[str]:
    assert outcome is not None
    best = plan.plans[0]
    superlative, verb = _WORDS["time" if plan.by == "cost" and not best.usd_per_hour else plan.by]
    limits = " within the limits" * bool(plan.budget_usd or plan.deadline_hours)
    proof = f"; none can be over {plan.optimality_gap:.0%} better" if (plan.optimality_gap or 0) >= 0.005 else ""
    lines = [f"Of {plan.set_ups_searched:,} set-ups it is the {superlative}{limits}{proof}"]
    waits = {"waiting for other GPUs": outcome.shares["communication"], "waiting for the host": outcome.shares["host"]}
    lost = "".join(
        f", and spends {share:.0%} of its time {what}" for what, share in waits.items() if share > _NOTED_SHARE
    )
    lines.append(f"It keeps its GPUs at {outcome.mfu:.0%} of their peak rate{lost}")
    if len(plan.plans) > 1:
        rival = plan.plans[1]
        line = f"The next, {rival.machine}, {verb} {_measure(plan, rival) / _measure(plan, best) - 1:.0%} more"
        if plan.by == "cost" and rival.usd_per_hour and best.usd_per_hour:
            price, speed = (
                (getattr(rival, name) / rival.gpus) / (getattr(best, name) / best.gpus)
                for name in ("usd_per_hour", "samples_per_second")
            )
            line += f": each of its GPUs has {price:.2g} times the price and does {speed:.2g} times the work"
        lines.append(line)
    if plan.by == "cost" and best.usd_per_hour:
        affordable = (s for s in plan.front if (s.usd or 0) <= (plan.budget_usd or math.inf))
        quick = next((s for s in affordable if _measure(plan, s) <= (1 + _NOTED_SHARE) * _measure(plan, best)), best)
        if (gain := quick.samples_per_second / best.samples_per_second) > _NOTED_GAIN:
            more = _measure(plan, quick) / _measure(plan, best) - 1
            price = f"{more:.0%} more" if more >= 0.005 else "the same money"
            lines.append(f"For {price}, {quick.machine} is {gain:,.1f} times as fast")
    if near := [set_up.machine for set_up in plan.plans[1:] if set_up.within_error]:
        listed = ", ".join(near[:4]) + f" and {len(near) - 4} more" * (len(near) > 4)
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
    tried = [c for c in search.candidates.everything() if c.outcome and c.outcome.peak_reserved_bytes]
    options = [(c.outcome.peak_reserved_bytes / c.limit_bytes, c.machine, c.way) for c in tried if c.outcome]
    closest = min(options, key=lambda option: option[0], default=search.candidates.nearest)
    if closest is None:
        return ["No set-up can run the job"]
    fullness, machine, way = closest
    method = " ".join(filter(None, (way.mesh.spelled(), "checkpointing" * way.checkpointing, f"batch {way.batch}")))
    return [
        f"Nothing fits. The nearest is {machine.gpus}x {machine.gpu.id} with {method}, "
        f"which needs {'' if options else 'at least '}{fullness:.2f} times the memory that it has"
    ]


def risks(plan: Plan) -> list[str]:
    if not plan.plans:
        return []
    best, warnings = plan.plans[0], []
    if plan.budget_usd and (best.usd_high or 0) > plan.budget_usd:
        warnings.append(f"The slow end of its range costs ${best.usd_high:,.2f}, which is over the budget")
    if plan.deadline_hours and (best.hours_high or 0) > plan.deadline_hours:
        warnings.append(f"The slow end of its range takes {best.hours_high:,.3g} hours, which is past the deadline")
    return warnings
