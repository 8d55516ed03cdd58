"""Builds the result of `plan` from the predictions that a search has made."""

from dryfit._commands.plan import reasons
from dryfit._commands.plan.candidates import COST, ENERGY, TIME
from dryfit._commands.plan.queries import Queries
from dryfit._commands.plan.result import Plan, RuledOut, SetUp
from dryfit._commands.plan.search import Search
from dryfit._commands.plan.space import Machine
from dryfit._predict.predictor import SEARCHED_COUNTS, SPARE_MEMORY
from dryfit._results.base import basis_of
from dryfit._workload.workload import Workload

_NOT_INCLUDED = ["data loading", "evaluation", "saving checkpoints", "restarts", "start-up and idle time", "storage"]


def set_up_of(search: Search, row: int) -> SetUp:
    """Return a row that was predicted in full, with the job's totals."""
    machine, speed, samples = search.candidates.machines[row], search.speeds[row], search.job.samples
    workload, offer = search.candidates.workload(row), machine.offer
    usd, seconds, joules = (float(search.scores[score, row]) for score in (COST, TIME, ENERGY))
    spread, tokens = speed.step_seconds_high / speed.step_seconds, workload.new_tokens or workload.seq
    figures: dict[str, float | None] = {}
    for suffix, factor in (("", 1), ("_low", 1 / spread), ("_high", spread)):
        figures[f"samples_per_second{suffix}"] = factor / seconds
        figures[f"hours{suffix}"] = samples and samples * seconds * factor / 3600
        figures[f"usd{suffix}"] = samples * usd * factor if offer and samples else None
    return SetUp(
        **workload.model_dump(include={"gpu", "gpus", "parallel", "precision", "batch", "accumulate", "checkpointing"}),
        **figures,  # type: ignore[arg-type]
        peak_reserved_bytes=search.footprints[row].peak_reserved_bytes,
        kwh=samples and samples * joules / 3.6e6,
        joules_per_sample=joules,
        usd_per_million_samples=offer and 1e6 * usd,
        usd_per_million_tokens=offer and tokens and 1e6 * usd / tokens,
        usd_per_hour=machine.usd_per_hour,
        provider=offer and offer.provider,
        instance=offer.instance if offer and machine.is_rented_whole else None,
        instances=-(-machine.gpus // (offer.gpus if offer and machine.is_rented_whole else machine.gpus_per_node)),
        price_source=offer and offer.source,
        retraced=True,
        flags=workload.flags(SEARCHED_COUNTS),
        warnings=[*speed.warnings, *_price_warnings(machine)],
    )


def _price_warnings(machine: Machine) -> list[str]:
    if machine.offer is None or machine.is_rented_whole:
        return []
    nearest = f"{machine.offer.provider}'s instance of {machine.offer.gpus}"
    return [f"No instance has {machine.gpus} of these, so the price is by the GPU of {nearest}; renting may cost more"]


def plan_of(
    search: Search, queries: Queries, assumptions: list[str], warnings: list[str]
) -> tuple[Plan, Workload | None]:
    """Return the plan, and the whole workload of its best set-up."""
    job, winner = search.job, search.best(queries.winner)
    by_card = {card: search.best(query) for card, query in queries.cards.items()}
    found = (row for row in by_card.values() if row is not None)
    rows = sorted(found, key=lambda row: (row != winner, search.scores[queries.winner.score, row]))

    def shown(row: int) -> SetUp:
        is_near = winner is not None and queries.is_within_error(row, winner)
        return set_up_of(search, row).model_copy(update={"within_error": is_near})

    front, simplest = list(map(shown, queries.front(search.best))), queries.simplest(search.best)
    why_not = {card: reasons.why_not(search, queries.cards[card]) for card, row in by_card.items() if row is None}
    plan = Plan(
        workload=job.workload,
        assumptions=[
            f"Each plan leaves {SPARE_MEMORY:.0%} of the card spare",
            *assumptions,
            *reasons.unproved(search, queries),
        ],
        warnings=warnings,
        basis=basis_of(predicted=("peak_reserved_bytes", "samples_per_second", "hours", "usd", "kwh")),
        **{name: getattr(job, name) for name in ("by", "samples", "global_batch", "budget_usd", "deadline_hours")},
        set_ups_searched=len(search.candidates.strategies),
        optimality_gap=None if winner is None else search.gap(queries.winner),
        explanation=[],
        plans=list(map(shown, rows)),
        cheapest=front[-1] if front else None,
        fastest=front[0] if front else None,
        simplest=None if simplest is None else shown(simplest),
        front=front,
        ruled_out=[RuledOut(gpu=card, reason=why) for card, why in (search.candidates.refusals | why_not).items()],
        changes=[],
        not_included=_NOT_INCLUDED,
    )
    explanation = reasons.why_none(plan, search) if winner is None else reasons.why_it_won(plan, search.speeds[winner])
    plan = plan.model_copy(update={"explanation": explanation, "warnings": warnings + reasons.risks(plan)})
    return plan, None if winner is None else search.candidates.workload(winner)
