"""A search as the result of `plan`."""

from dryfit._commands.plan import reasons
from dryfit._commands.plan.candidates import Candidate
from dryfit._commands.plan.result import Plan, RuledOut, SetUp
from dryfit._commands.plan.search import TIE, Allows, Best, Score, Search
from dryfit._commands.plan.space import Machine
from dryfit._predict.evaluator import SEARCHED_COUNTS, SPARE_MEMORY
from dryfit._results.base import basis_of
from dryfit._workload.workload import Workload

_NOT_INCLUDED = ["data loading", "evaluation", "saving checkpoints", "restarts", "start-up and idle time", "storage"]
_SKETCH_SPREAD = 1.35  # the usual range on an unmeasured card, with a sketch's own error
_FRONT_STEP = 0.75  # each point of the front takes at most this share of the next one's time


def set_up_of(search: Search, candidate: Candidate) -> SetUp:
    machine, outcome, job = candidate.machine, candidate.outcome, search.job
    workload, score, offer = search.candidates.workload(machine, candidate.way), search.score(candidate), machine.offer
    spread, tokens = outcome.spread if outcome else _SKETCH_SPREAD, workload.new_tokens or workload.seq
    figures: dict[str, float | None] = {}
    for suffix, factor in (("", 1), ("_low", 1 / spread), ("_high", spread)):
        figures[f"samples_per_second{suffix}"] = factor / score.time
        figures[f"hours{suffix}"] = job.samples and job.samples * score.time * factor / 3600
        figures[f"usd{suffix}"] = job.samples * score.cost * factor if offer and job.samples else None
    return SetUp(
        **workload.model_dump(include={"gpu", "gpus", "parallel", "precision", "batch", "accumulate", "checkpointing"}),
        **figures,  # type: ignore[arg-type]
        peak_reserved_bytes=outcome.peak_reserved_bytes if outcome else round(candidate.estimated_bytes),
        kwh=job.samples and job.samples * score.energy / 3.6e6,
        joules_per_sample=score.energy,
        usd_per_million_samples=offer and 1e6 * score.cost,
        usd_per_million_tokens=offer and tokens and 1e6 * score.cost / tokens,
        usd_per_hour=machine.usd_per_hour,
        provider=offer and offer.provider,
        instance=offer.instance if offer and machine.is_rented_whole else None,
        instances=-(-machine.gpus // (offer.gpus if offer and machine.is_rented_whole else machine.gpus_per_node)),
        price_source=offer and offer.source,
        retraced=outcome is not None,
        flags=workload.flags(SEARCHED_COUNTS),
        warnings=[*(outcome.warnings if outcome else ()), *_price_warnings(machine)],
    )


def _price_warnings(machine: Machine) -> list[str]:
    if machine.offer is None or machine.is_rented_whole:
        return []
    nearest = f"{machine.offer.provider}'s instance of {machine.offer.gpus}"
    return [f"No instance has {machine.gpus} of these, so the price is by the GPU of {nearest}; renting may cost more"]


def plan_of(search: Search, assumptions: list[str], warnings: list[str]) -> tuple[Plan, Workload | None]:
    """With the best plan's whole workload."""
    job, everything = search.job, search.candidates.everything()
    winner = search.best(everything, job.by, search.is_within_limits, must_retrace=True)
    by_card = {card: _best_of_card(search, own, winner) for card, own in _most_promising_first(search)}
    chosen = sorted((c for c in by_card.values() if c), key=search.figure)
    if winner and _leads(search, chosen[0], winner.candidate):
        winner = winner._replace(candidate=chosen[0])  # the budget had left it open, and it was retraced since
    chosen.sort(key=lambda c: winner is not None and c is not winner.candidate)
    simplest = _simplest(search, everything, winner.candidate) if winner else None
    search.turn_to_extras()
    front = _front(search, everything, winner.candidate if winner else None)

    def shown(candidate: Candidate) -> SetUp:
        is_near = winner is not None and _within_error(search, candidate, winner.candidate)
        return set_up_of(search, candidate).model_copy(update={"within_error": is_near})

    plans, shown_front = [shown(c) for c in chosen if c.fits], list(map(shown, front))
    ruled_out = _ruled_out(search, by_card)
    if not all(set_up.retraced for set_up in plans + shown_front):
        assumptions = [*assumptions, "Rows marked ≈ are estimated from a few blocks; --exact retraces all"]
    plan = Plan(
        workload=job.workload,
        assumptions=[f"Each plan leaves {SPARE_MEMORY:.0%} of the card spare", *assumptions],
        warnings=warnings,
        basis=basis_of(predicted=("peak_reserved_bytes", "samples_per_second", "hours", "usd", "kwh")),
        **{name: getattr(job, name) for name in ("by", "samples", "global_batch", "budget_usd", "deadline_hours")},
        set_ups_searched=search.candidates.searched,
        optimality_gap=winner and winner.gap,
        explanation=[],
        plans=plans,
        cheapest=shown_front[-1] if front else None,
        fastest=shown_front[0] if front else None,
        simplest=simplest and shown(simplest),
        front=shown_front,
        ruled_out=ruled_out,
        changes=[],
        not_included=_NOT_INCLUDED,
    )
    explanation = reasons.why_it_won(plan, winner.candidate.outcome) if winner else reasons.why_none(plan, search)
    plan = plan.model_copy(update={"explanation": explanation, "warnings": warnings + reasons.risks(plan)})
    return plan, winner and search.candidates.workload(winner.candidate.machine, winner.candidate.way)


def _ruled_out(search: Search, best_by_card: dict[str, Candidate | None]) -> list[RuledOut]:
    why = dict(search.candidates.reasons)
    for card, best in best_by_card.items():
        if best is None and card not in why:
            why[card] = _why_not(search, search.candidates.by_card[card])
    return [RuledOut(gpu=card, reason=reason) for card, reason in why.items()]


def _leads(search: Search, candidate: Candidate, winner: Candidate) -> bool:
    return search.figure(candidate) < search.figure(winner) * (1 - TIE)


def _most_promising_first(search: Search) -> list[tuple[str, list[Candidate]]]:
    """So that what is left of the budget goes to the nearest rivals."""

    def promise(item: tuple[str, list[Candidate]]) -> float:
        return min((search.bound(c).of(search.job.by) for c in item[1] if c.is_timed), default=float("inf"))

    return sorted(search.candidates.by_card.items(), key=promise)


def _best_of_card(search: Search, own: list[Candidate], winner: Best | None) -> Candidate | None:
    if winner is None or (own and own[0].machine.gpu is winner.candidate.machine.gpu):
        return winner and winner.candidate
    found = search.best(own, search.job.by, search.is_within_limits)
    if found and _leads(search, found.candidate, winner.candidate):  # then it must be sure
        found = search.best(own, search.job.by, search.is_within_limits, must_retrace=True)
    return found and found.candidate


def _within_error(search: Search, candidate: Candidate, winner: Candidate) -> bool:
    spread = min(c.outcome.spread if c.outcome else _SKETCH_SPREAD for c in (candidate, winner))
    return 1 / spread <= search.figure(candidate) / search.figure(winner) <= spread


def _intricacy(candidate: Candidate) -> tuple[int, bool]:
    """One GPU, replicas, shards, a model cut one way, a model cut several ways. Then whether it spans nodes."""
    mesh, machine = candidate.way.mesh, candidate.machine
    cuts = (mesh.tensor > 1) + (mesh.pipeline > 1)
    level = 2 + cuts + (mesh.shard > 1) if cuts else 2 if mesh.shard > 1 else int(mesh.gpus > 1)
    return level, machine.gpus > machine.gpus_per_node


def _simplest(search: Search, everything: list[Candidate], winner: Candidate) -> Candidate:
    most = search.figure(winner) * (winner.outcome.spread if winner.outcome else 1)

    def allows(score: Score, candidate: Candidate) -> bool:
        return score.of(search.job.by) <= most and search.is_within_limits(score, candidate)

    near = [candidate for candidate in everything if search.bound(candidate).of(search.job.by) <= most]
    for level in sorted({level for level in map(_intricacy, near) if level < _intricacy(winner)}):
        found = search.best((c for c in near if _intricacy(c) == level), search.job.by, allows)
        if found and _within_error(search, found.candidate, winner):
            return found.candidate
    return winner


def _front(search: Search, everything: list[Candidate], winner: Candidate | None) -> list[Candidate]:
    """From the fastest to the cheapest: the cheapest within ever shorter times."""

    def within(seconds: float) -> Allows:
        return lambda score, _: score.time <= seconds

    is_free = search.job.by == "cost" and search.job.deadline_hours is None and winner is not None
    cheapest = Best(winner, 0) if winner and is_free else search.best(everything, "cost", must_retrace=winner is None)
    fastest = cheapest and search.best(everything, "time")
    if cheapest is None or fastest is None:
        return []
    points = [cheapest.candidate]
    while (seconds := _FRONT_STEP * search.score(points[-1]).time) > search.score(fastest.candidate).time:
        everything = [candidate for candidate in everything if search.bound(candidate).time <= seconds]
        if (found := search.best(everything, "cost", within(seconds))) is None:
            break
        points.append(found.candidate)
    return _undominated(search, [*points, fastest.candidate, *([winner] if winner else [])])


def _undominated(search: Search, points: list[Candidate]) -> list[Candidate]:
    """From the fastest on, less each that costs more than a faster one."""
    front: list[Candidate] = []
    for point in sorted(dict.fromkeys(points), key=lambda c: (search.score(c).time, search.score(c).cost)):
        if not front or search.score(point).cost < search.score(front[-1]).cost * (1 + TIE):
            front.append(point)
    return front


def _why_not(search: Search, own: list[Candidate]) -> str:
    job, cheapest = search.job, search.best(own, "cost")
    if cheapest is None or not job.samples or not (job.budget_usd or job.deadline_hours):
        failures = [c.outcome.failure for c in own if c.outcome and c.outcome.failure]
        is_refused = failures and not any(c.outcome and c.outcome.peak_reserved_bytes for c in own)
        most = max(candidate.machine.gpus for candidate in own)
        if any(candidate.outcome is None for candidate in own):
            return f"It may just fit on {most}, or not; --exact finds out"
        return failures[0] if is_refused else f"It does not fit on {most} with memory to spare"
    if job.budget_usd and search.score(cheapest.candidate).cost * job.samples > job.budget_usd:
        return "It costs more than the budget"
    return "It cannot meet the deadline" + " within the budget" * bool(job.budget_usd)
