"""Says in words why an answer is as it is: what is missed, what is close, and what was ruled out."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from dryfit._base.errors import DryfitError, WorkloadError
from dryfit._commands.plan.result import RuledOut
from dryfit._commands.serve.findings import MOST_CARDS, Findings
from dryfit._commands.serve.launch.benchmark import bench_requests
from dryfit._commands.serve.question import MAX_REPLICAS, Candidate, Limits, Question
from dryfit._commands.serve.result import Deployment
from dryfit._report import units
from dryfit._serving.capacity.starting import DoesNotStart
from dryfit._serving.replica import Replica
from dryfit._workload.option import in_words

_MANY_PREEMPTIONS = 0.05  # for each request


def misses(question: Question, deployment: Deployment) -> str | None:
    """Return what a deployment misses, as a clause."""
    if not deployment.is_sustained:
        served = units.digits(deployment.greatest_rate or 0)
        return f"it cannot sustain --rate {question.load.rate:g}, and serves at most {served} requests a second"
    missed = [
        f"{what} is {units.duration(seconds)}, over {flag} {units.duration(limit)}"
        for what, flag, limit, seconds, _ in _latencies(question.limits, deployment)
        if seconds is not None and seconds > limit
    ]
    return in_words(missed) or (None if deployment.meets_limits else "users wait for room in the engine")


def lead_warnings(question: Question, lead: Deployment, better: Deployment | None) -> Iterator[str]:
    """Yield what must be known about the first deployment, the weightiest first."""
    instead = _instead(question, better, "is safe" if lead.meets_limits else "would do") if better else ""
    if missed := misses(question, lead):
        yield f"This set-up misses a limit: {missed}{instead}"
    elif not lead.meets_limits_safely:
        yield f"This meets the limits only within its error: {_at_the_slow_end(question.limits, lead)}{instead}"
    at_once = min(lead.max_concurrency, lead.max_seqs) * lead.replicas
    users = min(question.load.concurrency or 0, question.load.requests or math.inf)
    if not question.load.rate and at_once < users:
        what = "The cache holds" if lead.max_concurrency < lead.max_seqs else "The engine's --max-seqs admits"
        yield f"{what} {at_once:,} whole requests, so some of the {users:,} users wait for others"
    elif lead.preemptions_per_request > _MANY_PREEMPTIONS:
        share = f"{100 * lead.preemptions_per_request:.0f} times in 100 requests"
        yield f"The cache runs full: the engine drops a request and computes it again {share}"


def benchmark_warnings(limits: Limits, lead: Candidate) -> Iterator[str]:
    """Warn where the usual benchmark would miss a limit that real users, whose answers differ in length, do not."""
    load = lead.prediction.load
    is_open_ended = load.concurrency and not (load.rate or load.requests)
    if not (limits.ttft_seconds and is_open_ended and len(load.lengths) == 1 and limits.are_met_by(lead.prediction)):
        return
    seconds = lead.prediction.server.under(replace(load, requests=bench_requests(load))).outcome.ttft_seconds
    if seconds > limits.ttft_seconds:
        yield (
            "If all answers are equally long, as in a benchmark, users stay in step and the first token takes "
            f"{units.duration(seconds)}. --requests {bench_requests(load) * lead.replicas} plans for that"
        )


def _instead(question: Question, better: Deployment, verdict: str) -> str:
    if question.has_load:
        return f". {better.title} {verdict}" + (f", for ${usd:,.2f} an hour" if (usd := better.usd_per_hour) else "")
    price = f", for {units.dollars(usd)} a million tokens" if (usd := better.usd_per_million_tokens) else ""
    return f". {better.title} {verdict} with {units.digits(better.running_requests)} requests at once{price}"


def unit_warnings(limits: Limits) -> Iterator[str]:
    """Warn of a limit so loose that milliseconds were probably meant."""
    for flag, seconds, most in (("--ttft", limits.ttft_seconds, 200), ("--tpot", limits.tpot_seconds, 5)):
        if seconds and seconds >= most:
            yield f"{flag} is {seconds:g} seconds. If you mean milliseconds, write {seconds:g}ms"


def _at_the_slow_end(limits: Limits, deployment: Deployment) -> str:
    over = [
        f"{what} may be {units.duration(high)}"
        for what, _, limit, _, high in _latencies(limits, deployment)
        if high is not None and high > limit
    ]
    is_rate_in_doubt = not over or deployment.ttft_seconds_high is None
    return in_words(over + ["it may not sustain the rate"] * is_rate_in_doubt)


def _latencies(limits: Limits, of: Deployment) -> Iterator[tuple[str, str, float, float | None, float | None]]:
    """Yield each limited latency's name, flag and limit, with its mean and the slow end of its range."""
    if limits.ttft_seconds:
        yield "the time to the first token", "--ttft", limits.ttft_seconds, of.ttft_seconds, of.ttft_seconds_high
    if limits.tpot_seconds:
        yield "the time for each token", "--tpot", limits.tpot_seconds, of.tpot_seconds, of.tpot_seconds_high


def why_none(findings: Findings, nearest: Deployment | None) -> list[str]:
    """Return why there is no deployment."""
    question = findings.question
    if nearest is None:
        return [f"The model fits on nothing that can be rented. {refusal(findings)}"]
    lines = [f"Nothing meets the limits. In the nearest, {misses(question, nearest)}"]
    if nearest.is_sustained and nearest.running_requests < 2 * nearest.replicas:
        lines.append("That is about as fast as a lone request goes, so more replicas would not help")
    elif question.has_load and question.most_replicas == MAX_REPLICAS and 2 * nearest.replicas > MAX_REPLICAS:
        lines.append(f"The search stops at {MAX_REPLICAS:,} replicas. Ask about a part of the load, and multiply")
    return lines


def refusal(findings: Findings) -> DryfitError:
    """Return why nothing starts: the least lack of memory, or else the commonest reason."""
    errors = [error for _, error in _errors(findings)]
    if not errors:
        gpus = findings.question.splitting.gpus
        return WorkloadError(f"No offer has a machine for {gpus} GPUs. Name a --gpu to plan for your own machines.")
    lacking = [error for error in errors if isinstance(error, DoesNotStart)]
    if lacking:
        return min(lacking, key=lambda error: error.missing_bytes)
    counts = Counter(map(str, errors))
    return max(errors, key=lambda error: counts[str(error)])


def _errors(findings: Findings, card: str | None = None) -> Iterator[tuple[Replica, DryfitError]]:
    for set_up in findings.question.set_ups():
        if card in (None, set_up.gpu.id) and isinstance(error := findings.servers.attempt(set_up), DryfitError):
            yield set_up, error


def ruled_out(findings: Findings) -> list[RuledOut]:
    """Return why each card that has no deployment has none."""
    question, listed = findings.question, {candidate.replica.gpu.id for candidate in findings.deployments}
    by_card: dict[str, list[Replica]] = {card: [] for card in question.cards if card not in listed}
    for set_up in question.set_ups():
        by_card.get(set_up.gpu.id, []).append(set_up)
    return [RuledOut(gpu=card, reason=_why_not(findings, set_ups)) for card, set_ups in by_card.items()]


def _why_not(findings: Findings, set_ups: list[Replica]) -> str:
    if not set_ups:
        return "no machine on offer has so many GPUs"
    errors = []
    for set_up in reversed(set_ups):  # the largest are the likeliest to start
        if not isinstance(error := findings.servers.attempt(set_up), DryfitError):
            is_cut_short = len(findings.deployments) == MOST_CARDS
            return "it costs more than those listed, or misses the limits" if is_cut_short else "it misses the limits"
        errors.append(error)
    if any(isinstance(error, DoesNotStart) for error in errors):
        return f"too little memory on {units.plural(set_ups[-1].gpus, 'GPU')}, the most that are on offer together"
    return str(errors[-1])
