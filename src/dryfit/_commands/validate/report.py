"""Turns the checks' findings into a result, and says which errors are beyond what dryfit claimed."""

import math
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime

from dryfit._commands.validate.anonymous import anonymous
from dryfit._commands.validate.job import Claim, Finding, Site
from dryfit._commands.validate.result import Check, CheckRun, Figure, SkippedCheck, Validation
from dryfit._hardware.gpus import builtin_gpus
from dryfit._report import units
from dryfit._results.base import basis_of
from dryfit._results.calibration import LOCAL
from dryfit._runtime.noise import Quartiles

FIGURE_NAMES: dict[Figure, str] = {
    "peak_allocated_bytes": "peak allocated",
    "peak_reserved_bytes": "peak reserved",
    "capacity_bytes": "usable memory",
    "step_seconds": "step time",
}
_TIMES_IN_RANGE = 0.8  # the share of runs that a time's range is meant to hold
_CHANCE = 0.05
_NOISY_SHARE = 0.2
_USERS_OWN_FIELDS = ("aliases", "caveat", "checked_against", "architecture", "purchase_usd")

_ON_A_GPU = (
    "Each check ran in a new process, on random weights and inputs that stay on the device. A time is the median step",
)
_ON_THE_HOST = (
    "With no CUDA here, peak allocated is the bytes of the live tensors. That checks which tensors dryfit expects and "
    "for how long, but not its model of CUDA's allocator, workspaces and context",
    "Times are compared for one process in fp32. They check a calibration of this machine, and not the model of GPUs",
)


def validation_of(
    site: Site, findings: Mapping[str, Finding | None], elapsed_seconds: float, *, interrupted: bool
) -> Validation:
    """Build the result. A check with no finding never began."""
    checks, runs, skipped = [], [], []
    for name, found in findings.items():
        if found is None:
            reason = "The validation was interrupted" if interrupted else "No time was left; raise --time-budget"
            skipped.append(SkippedCheck(name=name, reason=reason))
        elif found.status == "skipped":
            skipped.append(SkippedCheck(name=name, reason=found.reason))
        else:
            runs.append(_run_of(name, found, interrupted))
            is_shared = site.is_in_use or found.lost_room
            checks += [
                check_of(name, figure, claim, found.measured[figure])
                for figure, claim in found.claims.items()
                if found.measured.get(figure) and not (figure == "capacity_bytes" and is_shared)
            ]
    warnings = [*_memory_warnings(checks, runs), *_time_warnings(checks, runs), *site.warnings]
    if unfinished := [run.name for run in runs if run.status in ("failed", "timed out")]:
        warnings.append(f"These checks did not finish: {', '.join(unfinished)}. --debug shows their output")
    if interrupted:
        warnings.append("The validation was interrupted, so some checks are missing")
    return Validation(
        assumptions=[*(_ON_A_GPU if site.machine.device == "cuda" else _ON_THE_HOST), *site.assumptions],
        warnings=warnings,
        basis=basis_of(predicted=("predicted", "low", "high"), measured=("measured", "seconds")),
        device=site.machine.device,
        machine=site.machine,
        card=_public_card(site),
        calibration_date=site.calibration and site.calibration.date,
        date=datetime.now(UTC).date().isoformat(),
        elapsed_seconds=elapsed_seconds,
        interrupted=interrupted,
        checks=checks,
        runs=runs,
        skipped=skipped,
    )


def _run_of(name: str, found: Finding, interrupted: bool) -> CheckRun:
    fields = found.model_dump(include=set(CheckRun.model_fields))
    if found.status == "interrupted" and not interrupted:  # the whole validation's time ran out
        fields["status"] = "timed out"
    fields["reason"] = anonymous(found.reason)
    return CheckRun(name=name, is_false_fit=found.status == "out of memory" and not found.lost_room, **fields)


def check_of(name: str, figure: Figure, claim: Claim, measured: float) -> Check:
    is_worse = measured < claim.low if figure == "capacity_bytes" else measured > claim.high
    return Check(
        name=name,
        figure=figure,
        measured=measured,
        error=claim.predicted / measured - 1,
        in_range=claim.low <= measured <= claim.high,
        risks_false_fit=is_worse and figure != "step_seconds",
        **claim._asdict(),
    )


def _public_card(site: Site) -> dict[str, object]:
    """Return the card without the names and remarks that a user's hardware file gave it."""
    builtin = builtin_gpus().get(site.card["id"])
    if builtin == site.gpu:
        return site.card
    figures = {name: value for name, value in site.card.items() if name not in _USERS_OWN_FIELDS}
    return figures | {"id": builtin.id if builtin else LOCAL, "name": site.machine.name}


def _memory_warnings(checks: list[Check], runs: list[CheckRun]) -> Iterator[str]:
    for run in runs:
        if run.is_false_fit:
            peak = units.size(run.predicted_peak_bytes)
            yield f'A false "fits": {run.name} ran out of memory, though dryfit predicted that its {peak} would fit'
        elif run.status == "out of memory":
            yield f"{run.name} ran out of memory after another program took some of the card. Run it again"
    if risky := [check for check in checks if check.risks_false_fit]:
        yield (
            f'Memory was underestimated by more than dryfit claims, so a narrow "fits" may be false here: '
            f"{_listed(risky)}"
        )
    others = [check for check in checks if check.figure != "step_seconds" and not check.risks_false_fit]
    if cautious := [check for check in others if not check.in_range]:
        yield f"Memory was overestimated by more than dryfit claims, which errs on the safe side: {_listed(cautious)}"


def _time_warnings(checks: list[Check], runs: list[CheckRun]) -> Iterator[str]:
    times = [check for check in checks if check.figure == "step_seconds"]
    if outside := [check for check in times if not check.in_range]:
        is_chance = chance_of_misses(len(outside), len(times)) > _CHANCE
        verdict = "which chance can explain" if is_chance else "too many for chance"
        yield (
            f"The time is outside its claimed range in {len(outside)} of {len(times)} checks, {verdict}, as a range "
            f"is meant to hold 4 runs in 5: {', '.join(f'{check.name} {check.error:+.0%}' for check in outside)}"
        )
    spreads = {run.name: Quartiles.of(run.seconds) for run in runs if run.seconds}
    if noisy := [name for name, (low, median, high) in spreads.items() if high - low > _NOISY_SHARE * median]:
        yield f"The steps of {', '.join(noisy)} differed much in time. Close other programs"


def chance_of_misses(misses: int, count: int) -> float:
    """Return the probability that at least so many of `count` honest ranges miss their run."""
    return sum(
        math.comb(count, missed) * (1 - _TIMES_IN_RANGE) ** missed * _TIMES_IN_RANGE ** (count - missed)
        for missed in range(misses, count + 1)
    )


def _listed(checks: list[Check]) -> str:
    return ", ".join(f"{check.name} ({FIGURE_NAMES[check.figure]} {check.error:+.1%})" for check in checks)
