"""Explains a plan in words: why its set-up leads, why others do not, and what could change the answer."""

import math
from collections.abc import Iterator

import numpy as np

from dryfit._commands.plan.billing import COST, SPOT_HOURS_BETWEEN_INTERRUPTIONS, TIME
from dryfit._commands.plan.job import Job
from dryfit._commands.plan.machines import why_no_more
from dryfit._commands.plan.queries import Queries
from dryfit._commands.plan.result import Plan, SetUp
from dryfit._commands.plan.search import Query, Search
from dryfit._estimate.memory import ERROR_UNDER_A_TRAINER
from dryfit._predict.predictor import SPARE_MEMORY
from dryfit._report import units
from dryfit._results.speed import Speed

BUDGET_ENDED = "The search's budget ended"
IT_OFFLOADS = "It offloads"
_NOT_REACHED = f"{BUDGET_ENDED} before it found a set-up for it; --exact goes on"
_NOTED_SHARE = 0.05
_LEAST_NOTED_GAP, _LARGEST_NOTED_GAP = 0.005, 0.25  # a larger gap says more of the bounds than of the plan


def superlative(plan: Plan) -> str:
    """Return the word for the best by the plan's goal."""
    if plan.by == "energy":
        return "least power-hungry"
    if plan.by == "time" or not any(set_up.usd_per_hour for set_up in plan.plans):
        return "fastest"
    return "best value" if plan.is_sized_by_budget else "cheapest"


def _compared(plan: Plan, set_up: SetUp, other: SetUp) -> str:
    """Return how one set-up does beside another by the plan's goal, as in "costs 4% more"."""
    if plan.by == "energy":
        verb, ratio = "uses", set_up.joules_per_sample / other.joules_per_sample
    elif plan.by == "time" or not (set_up.usd_per_million_samples and other.usd_per_million_samples):
        verb, ratio = "takes", other.samples_per_second / set_up.samples_per_second
        ratio = set_up.hours / other.hours if set_up.hours and other.hours and not plan.is_sized_by_budget else ratio
    elif plan.is_sized_by_budget and set_up.samples and other.samples:
        verb, ratio = "buys", set_up.samples / other.samples
    else:
        verb, ratio = (
            "costs",
            (set_up.usd or set_up.usd_per_million_samples) / (other.usd or other.usd_per_million_samples),
        )
    if abs(ratio - 1) < 0.005:
        return f"{verb} the same"
    return f"{verb} {abs(ratio - 1):.0%} {'more' if ratio > 1 else 'less'}"


def why_it_leads(plan: Plan, speed: Speed) -> list[str]:
    """Return the reasons for `plans[0]`, the most important first."""
    lead, best, measured = plan.plans[0], plan.best or plan.plans[0], plan.best_measured
    gap, limits = plan.optimality_gap or 0, " within the limits" if plan.budget_usd or plan.deadline_hours else ""
    found = " that the search found" if gap >= _LEAST_NOTED_GAP else ""
    proof = f"; none can be over {gap:.0%} better" if _LEAST_NOTED_GAP <= gap <= _LARGEST_NOTED_GAP else ""
    if lead.flags == best.flags:
        lines = [
            f"Of {units.plural(plan.set_ups_searched, 'set-up')} it is the {superlative(plan)}{found}{limits}{proof}"
        ]
    else:
        saving = _compared(plan, best, lead)
        name = f"{best.machine} with {best.method}" if best.machine == lead.machine else best.machine
        lines = [f"It is the simplest within the error of the {superlative(plan)}, {name}, which {saving}"]
    if not lead.is_measured and measured:
        lines.append(
            f"Its time is extrapolated: no run like this was measured on {lead.gpu}. "
            f"On a measured card the best is {measured.machine}, which {_compared(plan, measured, lead)}"
        )
    shares = {bound: seconds / speed.step_seconds for bound, seconds in speed.seconds_by_bound.items()}
    waits = {"for other GPUs": shares["communication"], "for the host": shares["host"]}
    lost = [f"{share:.0%} of the time {what}" for what, share in waits.items() if share > _NOTED_SHARE]
    lines.append(
        f"Its GPUs run at {speed.mfu:.0%} of their peak rate" + (f", and wait {' and '.join(lost)}" if lost else "")
    )
    if rival := next((set_up for set_up in plan.plans[1:] if set_up.flags != best.flags), None):
        line = f"The next card, {rival.machine}, {_compared(plan, rival, lead)}"
        if plan.by == "cost" and rival.usd_per_hour and lead.usd_per_hour:
            price, work = (
                (getattr(rival, name) / rival.gpus) / (getattr(lead, name) / lead.gpus)
                for name in ("usd_per_hour", "samples_per_second")
            )
            line += f": each of its GPUs has {price:.2g} times the price and does {work:.2g} times the work"
        lines.append(line)
    if near := [set_up.machine for set_up in plan.plans[1:] if set_up.within_error]:
        listed = ", ".join(near[:4]) + (f" and {len(near) - 4} more" if len(near) > 4 else "")
        lines.append(f"{listed} may do as well in a real run")
    return lines


def why_none(plan: Plan, search: Search) -> list[str]:
    """Return why there is no plan, and what comes nearest."""
    if search.is_budget_too_small:
        return ["The budget ends before any machine has started up and made one step"]
    if plan.cheapest and plan.fastest and plan.samples:
        in_time = [s for s in plan.front if (s.hours or 0) <= (plan.deadline_hours or math.inf)]
        nearest, limit = (in_time[-1], "budget") if in_time else (plan.fastest, "deadline")
        hours = (nearest.hours or 0) - plan.skipped_hours(nearest)
        cost = f" and costs ${nearest.usd:,.2f}" if nearest.usd else ""
        return [f"Nothing meets the {limit}. The nearest, {nearest.machine}, takes {hours:,.3g} hours{cost}"]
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


def why_not(search: Search, card: str, query: Query) -> str:
    """Return why a card has no row in the plan."""
    job, rows, possible = search.job, query.rows.tolist(), search.possible_rows(query.rows)
    if search.looks_promising(query):
        return _NOT_REACHED
    if all(map(search.failure, rows)):
        return str(search.failure(rows[0]))
    gpus = int(search.candidates.gpus[query.rows].max())
    most = (
        f"on {gpus}"
        if "gpus" in job.pinned
        else f"on {gpus}, {why_no_more(search.candidates.offers[card], gpus, job.max_gpus)}"
    )
    if len(search.open_rows(query)):
        aim = "meet the limits" if job.budget_usd or job.deadline_hours else "fit"
        return f"Nothing looks likely to {aim} {most} (--exact makes sure)"
    if not len(possible):
        if reasons := [why for row in rows if "host memory" in (why := search.failure(row) or "")]:
            return reasons[-1]
        return f"It does not fit {most}"
    least = search.least(possible).min(axis=1)
    if least[TIME] > query.most_seconds:
        return f"It cannot meet the deadline {most}"
    if least[COST] > query.most_usd or math.isinf(least[COST]):
        return "It costs more than the budget"
    return "It cannot meet the deadline within the budget"


def allowances(plan: Plan, job: Job) -> Iterator[str]:
    """Yield what the totals allow for."""
    lead = plan.plans[0] if plan.plans else None
    if lead and lead.hours and lead.startup_hours:
        source = "provisioning, installing and downloading (--startup)" if job.startup_hours is None else "start-up"
        yield f"Each machine is paid {units.duration(3600 * lead.startup_hours)} for {source}"
    if lead and lead.usd_high and plan.is_sized_by_budget:
        yield f"At the slow end of its range, finishing all of these steps would cost {units.dollars(lead.usd_high)}"
    if lead and lead.is_spot:
        yield f"A spot machine is lost once in {SPOT_HOURS_BETWEEN_INTERRUPTIONS} h, and the job then resumes"
    yield f"Each plan leaves {SPARE_MEMORY:.0%} of the card spare"


def unproved(search: Search, queries: Queries) -> list[str]:
    """Return a note if the search's budget ended while some card's row might still be bettered."""
    if any(search.best(query) is not None and search.gap(query) for query in queries.cards.values()):
        return [f"{BUDGET_ENDED}, so a card may have a better set-up than its row; --exact proves each"]
    return []


def risks(plan: Plan) -> Iterator[str]:
    """Yield warnings of limits that the plan may pass, a job smaller than a step, and cards not reached."""
    lead = plan.plans[0] if plan.plans else None
    is_one_inference_step = lead is not None and lead.steps == 1 and not plan.global_batch
    if lead and is_one_inference_step and plan.samples and plan.samples < lead.batch * (lead.microbatches or 1):
        yield "The job is less than one step, which is charged whole. Check its size, or lower --batch"
    spare_share = 1 - lead.peak_reserved_bytes / lead.capacity_bytes if lead and lead.capacity_bytes else 1
    if plan.workload.trainer != "plain" and spare_share < ERROR_UNDER_A_TRAINER:
        yield (
            f"It leaves {spare_share:.0%} of the GPU, and a real run may take {ERROR_UNDER_A_TRAINER:.0%} more. "
            "Try a few steps before a long rental"
        )
    if lead and not plan.is_sized_by_budget:  # with no size, the range is in the work that the budget buys
        slow_hours = (lead.hours_high or 0) - plan.skipped_hours(lead)
        if plan.budget_usd and (lead.usd_high or 0) > plan.budget_usd:
            yield f"The slow end of its range costs ${lead.usd_high:,.2f}, which is over the budget"
        if plan.deadline_hours and slow_hours > plan.deadline_hours:
            yield f"The slow end of its range takes {slow_hours:,.3g} hours, which is past the deadline"
    if plan.samples and plan.global_batch and plan.samples < plan.global_batch:
        yield (
            f"The job's {plan.samples:,.3g} samples are less than one step of {plan.global_batch:,}, which is charged "
            "whole. Check its size, or lower --global-batch"
        )
    if missing := sum(card.reason == _NOT_REACHED for card in plan.ruled_out):
        yield f"{BUDGET_ENDED} with no row for {missing} of the cards; --exact or --gpu gives them"
