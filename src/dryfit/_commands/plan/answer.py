"""Builds the result of `plan` from the predictions that a search has made."""

from collections.abc import Iterator

from dryfit._commands.plan import reasons
from dryfit._commands.plan.billing import COST, ENERGY
from dryfit._commands.plan.machines import UNKNOWN_NETWORK_GBITS, Machine
from dryfit._commands.plan.queries import Queries
from dryfit._commands.plan.result import Plan, RuledOut, SetUp
from dryfit._commands.plan.search import Search
from dryfit._commands.plan.size import tokens_per_sample
from dryfit._hardware.prices import age_warning
from dryfit._predict.predictor import SEARCHED_COUNTS
from dryfit._predict.strategy import Settings
from dryfit._report import units
from dryfit._results.base import basis_of

_NOT_INCLUDED = [
    "data loading",
    "evaluation",
    "saving checkpoints (up to 5% of the time, or 10% on spot)",
    "crashes",
    "waiting for capacity",
    "storage",
]
_CHOICES = {"gpu", "gpus", "parallel", "precision", "batch", "accumulate", "microbatches"}


def set_up_of(search: Search, row: int) -> SetUp:
    """Return a row that was predicted in full, with the job's totals."""
    candidates, speed, footprint = search.candidates, search.speeds[row], search.footprints[row]
    machine, workload, billing = candidates.machines[row], candidates.workload(row), candidates.billing
    offer, step_samples, tokens = (
        machine.offer,
        float(billing.step_samples[row]),
        tokens_per_sample(workload, candidates.batches),
    )
    totals = billing.totals(row, speed.step_seconds)
    startup_seconds, slowdown = float(billing.startup_seconds[row]), float(billing.spot_slowdown[row])
    figures: dict[str, float | None] = {}
    ends = {"": speed.step_seconds, "_low": speed.step_seconds_low, "_high": speed.step_seconds_high}
    for suffix, step_seconds in ends.items():
        hours = totals and (startup_seconds + float(totals.steps) * step_seconds * slowdown) / 3600
        figures[f"hours{suffix}"] = hours
        figures[f"usd{suffix}"] = hours and machine.usd_per_hour and hours * machine.usd_per_hour
    samples = search.job.samples or (totals and float(totals.steps) * step_samples)
    usd_per_sample = machine.usd_per_hour and machine.usd_per_hour / 3600 * speed.step_seconds * slowdown / step_samples
    return SetUp(
        **workload.model_dump(include={*_CHOICES, "checkpointing", "chunked_loss", *Settings._fields}),
        host_bytes=search.host_bytes.get(row) or None,
        **figures,  # type: ignore[arg-type]
        samples_per_second=step_samples / speed.step_seconds,
        samples_per_second_low=step_samples / speed.step_seconds_high,
        samples_per_second_high=step_samples / speed.step_seconds_low,
        peak_reserved_bytes=footprint.peak_reserved_bytes,
        capacity_bytes=footprint.capacity_bytes,
        steps=totals and int(totals.steps),
        samples=samples,
        tokens=samples and tokens and samples * tokens,
        startup_hours=startup_seconds / 3600,
        kwh=samples and samples * float(search.scores[ENERGY, row]) / 3.6e6,
        joules_per_sample=speed.joules_per_sample,
        usd_per_million_samples=usd_per_sample and 1e6 * usd_per_sample,
        usd_per_million_tokens=usd_per_sample and tokens and 1e6 * usd_per_sample / tokens,
        usd_per_hour=machine.usd_per_hour,
        provider=offer and offer.provider,
        instance=offer.instance if offer and machine.is_rented_whole else None,
        instances=machine.instances,
        network_gbits=machine.network_gbits if machine.instances > 1 else None,
        price_source=offer and offer.source,
        price_date=offer and offer.dated,
        is_spot=offer is not None and offer.is_spot,
        retraced=True,
        is_measured=search.is_measured(row),
        flags=search.session.flags(workload, SEARCHED_COUNTS),
        warnings=[*_host_warnings(search, row), *_rental_warnings(machine), *speed.warnings],
    )


def _host_warnings(search: Search, row: int) -> Iterator[str]:
    offer = search.candidates.machines[row].offer
    is_checked = offer is not None and offer.host_gib is not None and not search.job.is_on_own_machine
    if search.candidates.workload(row).offload and not is_checked:
        size = units.size(search.host_bytes[row])
        yield f"{reasons.IT_OFFLOADS}, so check that each machine has {size} of host memory"


def _rental_warnings(machine: Machine) -> Iterator[str]:
    offer = machine.offer
    if offer is None:
        if machine.instances > 1:
            yield f"No listed offer joins {machine.gpus} of these, so they have no price and are planned as your own"
        return
    if warning := age_warning(offer):
        yield warning
    if not machine.is_rented_whole:
        nearest = f"{offer.provider}'s instance of {offer.gpus}"
        yield f"No instance has {machine.gpus} of these, so the price is by the GPU of {nearest}; renting may cost more"
    if machine.instances > 1 and offer.network_gbits and (machine.network_gbits or 0) > offer.network_gbits:
        yield f"--network is faster than the {offer.network_gbits:g} Gb/s that a task gets at {offer.provider}"
    if machine.instances > 1 and not offer.network_gbits and machine.network_gbits == UNKNOWN_NETWORK_GBITS:
        yield f"The offer names no network, so {UNKNOWN_NETWORK_GBITS:g} Gb/s is assumed; --network gives the real one"


def plan_of(search: Search, queries: Queries, assumptions: list[str], warnings: list[str]) -> tuple[Plan, int | None]:
    """Return the plan, and the row that it recommends."""
    job, best, lead = search.job, search.best(queries.winner), queries.simplest(search.best)
    by_card = {card: search.best(query) for card, query in queries.cards.items()}
    if lead is not None:
        by_card[search.candidates.machines[lead].gpu.id] = lead
    found = (row for row in by_card.values() if row is not None)
    rows = sorted(found, key=lambda row: (row != lead, *search.scores[[queries.winner.score, COST], row]))

    def shown(row: int) -> SetUp:
        is_near = best is not None and queries.is_within_error(row, best)
        return set_up_of(search, row).model_copy(update={"within_error": is_near})

    plans, front = list(map(shown, rows)), list(map(shown, queries.front(search.best)))
    measured = queries.best_measured(search.best)
    why_not = {card: reasons.why_not(search, card, queries.cards[card]) for card, row in by_card.items() if row is None}
    samples, tokens = (
        job.samples or (plans[0].samples if plans else None),
        tokens_per_sample(job.workload, search.candidates.batches),
    )
    plan = Plan(
        workload=job.workload,
        basis=basis_of(predicted=("peak_reserved_bytes", "samples_per_second", "hours", "usd", "kwh")),
        **{name: getattr(job, name) for name in ("by", "global_batch", "budget_usd", "deadline_hours")},
        samples=samples,
        tokens=samples and tokens and samples * tokens,
        is_sized_by_budget=bool(job.budget_usd and not job.samples),
        is_on_own_machine=job.is_on_own_machine,
        set_ups_searched=len(search.candidates.strategies),
        optimality_gap=None if best is None else search.gap(queries.winner),
        explanation=[],
        plans=plans,
        best=None if best is None else shown(best),
        best_measured=None if measured is None else shown(measured),
        cheapest=front[-1] if front else None,
        fastest=front[0] if front else None,
        simplest=plans[0] if plans else None,
        front=front,
        ruled_out=[RuledOut(gpu=card, reason=why) for card, why in (search.candidates.refusals | why_not).items()],
        changes=[],
        not_included=_NOT_INCLUDED,
    )
    texts = {
        "explanation": reasons.why_none(plan, search)
        if lead is None
        else reasons.why_it_leads(plan, search.speeds[lead]),
        "warnings": [*warnings, *reasons.risks(plan)],
        "assumptions": [*reasons.allowances(plan, job), *assumptions, *reasons.unproved(search, queries)],
    }
    return plan.model_copy(update=texts), lead
