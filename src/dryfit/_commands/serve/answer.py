"""Gathers the findings into the result of `serve`."""

import shlex
from collections.abc import Iterator
from functools import partial

from dryfit._base.errors import DryfitError
from dryfit._commands.serve import reasons
from dryfit._commands.serve.curve import curve_of
from dryfit._commands.serve.deployments import deployment_of
from dryfit._commands.serve.findings import Findings
from dryfit._commands.serve.launch.source import Source
from dryfit._commands.serve.question import BRIEF_WAIT_SECONDS, Candidate, Question
from dryfit._commands.serve.result import Alternative, Serving
from dryfit._commands.serve.splits import Split
from dryfit._results.base import basis_of
from dryfit._serving.capacity.starting import DoesNotStart
from dryfit._workload.workload import Workload

_BASIS = basis_of(predicted=("deployments", "curve", "most_users"))


def serving_of(findings: Findings, source: Source, workload: Workload) -> Serving:
    """Return the result. It raises where the user's own choices leave nothing that starts."""
    question, written = findings.question, partial(deployment_of, findings.question, source)
    if not findings.deployments and not findings.has_starting_set_up():
        error = reasons.refusal(findings)
        if question.is_pinned or not isinstance(error, DoesNotStart):
            raise _with_advice(error, findings)
    beside = {
        "safe": findings.safe(),
        "remedy": findings.remedy(),
        "nearest": findings.nearest(),
    }
    others = {name: candidate and written(candidate) for name, candidate in beside.items()}
    deployments = list(map(written, findings.deployments))
    lead = findings.deployments[0] if findings.deployments else beside["nearest"]
    curve, most_users = curve_of(lead, question.limits) if lead else ([], None)
    load, model = question.load, question.model
    return Serving(
        workload=workload.replace(seq=round(load.mean_prompt_tokens), new_tokens=round(load.mean_answer_tokens)),
        engine=question.engine.name,
        engine_version=question.engine.release,
        shared_prefix=load.shared_prefix_tokens,
        concurrency=load.concurrency,
        rate=load.rate,
        requests=load.requests,
        seed=load.seed,
        ttft_limit_seconds=question.limits.ttft_seconds,
        tpot_limit_seconds=question.limits.tpot_seconds,
        is_pinned=question.is_pinned,
        deployments=deployments,
        **others,  # type: ignore[arg-type]
        alternatives=[Alternative(flags=flags, deployment=written(best)) for flags, best in findings.alternatives()],
        curve=curve,
        most_users=most_users,
        explanation=[] if deployments else reasons.why_none(findings, others["nearest"]),
        ruled_out=reasons.ruled_out(findings),
        set_ups_searched=sum(1 for _ in question.set_ups()),
        warnings=[
            *reasons.unit_warnings(question.limits),
            *(
                reasons.lead_warnings(question, deployments[0], others["safe"] or others["remedy"])
                if deployments
                else ()
            ),
            *(reasons.benchmark_warnings(question.limits, lead) if lead else ()),
            *model.warnings,
        ],
        assumptions=list(dict.fromkeys(_assumptions(question, lead))),
        basis=_BASIS,
    )


def _with_advice(error: DryfitError, findings: Findings) -> DryfitError:
    """Add what would start to the error of a pinned set-up that has too little memory."""
    if not isinstance(error, DoesNotStart):
        return error
    ways = [shlex.join(flags) for flags, _ in findings.alternatives()]
    if remedy := findings.remedy():
        split = Split(remedy.replica.tensor, remedy.replica.pipeline, remedy.replica.expert)
        ways.insert(0, f"--gpus {split.gpus}" + (f" --parallel {split.spelled}" if split.spelled else ""))
    return (
        DoesNotStart(f"{error} It would start with {', or with '.join(ways)}.", error.missing_bytes) if ways else error
    )


def _assumptions(question: Question, lead: Candidate | None) -> Iterator[str]:
    if question.limits.has_latency:
        yield "The limits apply to the mean over requests; the 99th percentile is shown beside it"
    if question.limits.without_queue:
        yield f"With no --ttft, users wait for room in the engine for no more than {BRIEF_WAIT_SECONDS} s on average"
    if not question.has_load:
        as_full = "as full as the limits allow" if lead and lead.prediction.load.concurrency else "full"
        yield f"With no --concurrency or --rate the engine is kept {as_full}, and tokens are priced at that load"
    if lead is not None:
        if lead.replicas > 1:
            yield "A balancer deals the requests evenly among the replicas, and latencies are the busiest one's"
        if lead.rental.offer is None:
            yield f"{lead.rental.gpus} of {lead.replica.gpu.id} have no known price together (--prices gives one)"
        else:
            yield "Prices are for the machines alone, all day, with no spare replica; tokens are those of the answers"
        yield from lead.prediction.outcome.assumptions
        yield from lead.prediction.server.capacity.assumptions
    yield from question.model.assumptions
