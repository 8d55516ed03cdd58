"""The function behind `dryfit plan`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Unpack

from pydantic import Field

from dryfit._base.collector import collector_paused
from dryfit._base.errors import WorkloadError, suggest
from dryfit._commands.memory.breakdown import memory_of
from dryfit._commands.memory.view import memory_document
from dryfit._commands.plan.answer import plan_of
from dryfit._commands.plan.candidates import Candidates
from dryfit._commands.plan.changes import changes_that_fit
from dryfit._commands.plan.durations import Hours
from dryfit._commands.plan.emit.options import Bucket, Checkpoint, Data, Emit, Tokenizer
from dryfit._commands.plan.emit.request import emit_request
from dryfit._commands.plan.emit.write import emit_job
from dryfit._commands.plan.queries import Queries, budget_seconds
from dryfit._commands.plan.result import Goal, Plan
from dryfit._commands.plan.search import Search
from dryfit._commands.plan.space import MAX_GPUS, Job
from dryfit._commands.plan.view import plan_document, with_details
from dryfit._commands.profile.counts import profile_of
from dryfit._commands.profile.view import profile_document
from dryfit._console.command import command
from dryfit._console.shared_options import LivePrices, Output, Prices
from dryfit._hardware.price_file import known_prices
from dryfit._hardware.prices import Offer
from dryfit._predict.effort import Effort
from dryfit._predict.predict import predict
from dryfit._predict.predictor import Predictor
from dryfit._predict.session import Loss, ModelSession
from dryfit._report.document import Document
from dryfit._report.output import check_destinations, write_output
from dryfit._report.progress import progress
from dryfit._workload.consumer import FIRST_RELEASE_OPTIONS, Consumer
from dryfit._workload.keywords import WorkloadOptions
from dryfit._workload.mesh import mesh_of
from dryfit._workload.option import Option, flag
from dryfit._workload.quantities import Dollars, Quantity
from dryfit._workload.request import names_gpu_count
from dryfit._workload.workload import MAX_BATCH, Workload

_GLOBAL_BATCH_TOKENS = 2**19
_GLOBAL_BATCH_SAMPLES = 256

_PLAN = Consumer("plan", honours=FIRST_RELEASE_OPTIONS, chooses_gpus=True)


@command(_PLAN)
def plan(
    model: object,
    *,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    loss: Loss | None = None,
    tokens: Annotated[
        float | None,
        Field(gt=0, le=1e20),
        Quantity,
        Option("The job's size in tokens, such as 500M or 10B.", metavar="N"),
    ] = None,
    samples: Annotated[
        float | None, Field(gt=0, le=1e20), Quantity, Option("The job's size in samples.", metavar="N")
    ] = None,
    epochs: Annotated[float | None, Field(gt=0, le=1e9), Option("Passes over them.", default="1", metavar="N")] = None,
    global_batch: Annotated[
        int | None,
        Field(ge=1, le=MAX_BATCH),
        Option("Samples in an optimizer step.", default="about 2^19 tokens, else 256"),
    ] = None,
    budget: Annotated[
        float | None, Field(gt=0, le=1e12), Dollars, Option("The most that it may cost.", metavar="USD")
    ] = None,
    deadline: Annotated[
        float | str | None, Hours, Option("Hours, or a time such as 90m, 36h or 3d.", metavar="TIME")
    ] = None,
    max_gpus: Annotated[
        int | None, Field(ge=1, le=MAX_GPUS), Option("The most GPUs to use.", default=str(MAX_GPUS))
    ] = None,
    provider: Annotated[
        str | Sequence[str] | None, Option("Rent only from these, named with commas.", metavar="NAMES")
    ] = None,
    by: Annotated[Goal | None, Option("What to minimize.", default="cost")] = None,
    exact: Annotated[bool, Option("Prove each card's row the best, however long it takes.")] = False,
    prices: Prices = None,
    live_prices: LivePrices = False,
    emit: Emit = None,
    data: Data = None,
    checkpoint: Checkpoint = None,
    tokenizer: Tokenizer = None,
    bucket: Bucket = None,
    output: Output = None,
    **workload: Unpack[WorkloadOptions],
) -> Plan:
    """Finds each card's best set-up that fits, the best first. Any workload option that is given is kept."""
    _check_job_size(tokens, samples, epochs=epochs, budget=budget, deadline=deadline)
    check_destinations(output, inputs=[model, prices, workload.get("hardware")])
    session = ModelSession(model, args, kwargs, loss, workload, _PLAN)
    _check_gpu_limit(session, max_gpus)
    _check_global_batch_is_reachable(session, global_batch)
    request = emit_request(session, emit, data=data, checkpoint=checkpoint, tokenizer=tokenizer, bucket=bucket)
    price_list = known_prices(prices, live_prices, session.gpus)
    offers = _offers_by_card(session, price_list.offers, provider, budget)
    with collector_paused():
        reference = session.reference_trace(folded=True)
        job = Job(
            reference.workload,
            session.pinned,
            _global_batch(global_batch, reference.workload, session.pinned),
            _samples(tokens, samples, epochs or 1, reference.workload),
            by=by or "cost",
            budget_usd=budget,
            deadline_hours=None if deadline is None else float(deadline),
            max_gpus=max_gpus or MAX_GPUS,
            data_parallel_only=emit is not None,
        )
        notes = [*reference.assumptions, *_assumptions(job, offers, prices is None and not live_prices)]
        effort_budget = math.inf if exact else budget_seconds(reference)
        with progress("Searching", None if exact else effort_budget) as advance:
            predictor = Predictor(session, Effort(advance))
            search = Search(Candidates(job, predictor, offers), predictor)
            queries = Queries(search)
            queries.pursue(effort_budget)
        result, best = plan_of(search, queries, notes, [*reference.warnings, *price_list.warnings])
        if not result.front:
            changes, warnings = changes_that_fit(predictor, job, offers, effort_budget)
            result = result.model_copy(update={"changes": changes, "warnings": result.warnings + warnings})
    result = session.with_warnings(result)
    if emit is not None and best is None:
        result = result.model_copy(update={"warnings": [*result.warnings, "With no plan, --emit wrote nothing"]})
    if request is not None and best is not None and (row := search.best(queries.winner)) is not None:
        emitted = emit_job(request, result, best, reference, search.candidates.machines[row].offer)
        result = result.model_copy(update={"emitted": emitted})
    has_page = output is not None and Path(output).suffix.lower() == ".html"
    write_output(output, result, lambda _: _page(session, result, best) if has_page and best else plan_document(result))
    return result


def _check_job_size(tokens: float | None, samples: float | None, **needing_it: object) -> None:
    if tokens and samples:
        raise WorkloadError("--tokens and --samples both give the job's size. Keep one.")
    for name, value in needing_it.items():
        if value and not (tokens or samples):
            needed = "the size of one epoch" if name == "epochs" else "the job's size"
            raise WorkloadError(f"{flag(name)} needs {needed}. Add --samples or --tokens.")


def _check_gpu_limit(session: ModelSession, max_gpus: int | None) -> None:
    gpus, limit = mesh_of(session.workload).gpus, max_gpus or MAX_GPUS
    if gpus > limit and "gpus" in session.pinned:
        raise WorkloadError(f"--gpus is more than the {limit} that plan may use. Lower it.")
    if gpus > limit and "parallel" in session.pinned and max_gpus:
        raise WorkloadError(f"--parallel takes {gpus} GPUs, and --max-gpus is {max_gpus}. Make them agree.")


def _check_global_batch_is_reachable(session: ModelSession, global_batch: int | None) -> None:
    asked, pinned = session.workload, session.pinned
    is_count_fixed = "gpus" in pinned or ("parallel" in pinned and names_gpu_count(asked.parallel))
    most = asked.micro_batch * asked.accumulate * mesh_of(asked).replicas
    if asked.mode == "train" and is_count_fixed and {"batch", "accumulate"} <= pinned and most < (global_batch or 0):
        raise WorkloadError(
            f"--global-batch is {global_batch}, and --batch, --accumulate and the GPUs make {most}. Drop one of them."
        )


def _offers_by_card(
    session: ModelSession, offers: list[Offer], provider: str | Sequence[str] | None, budget: float | None
) -> dict[str, list[Offer]]:
    """A card that was named and has no price is one's own."""
    names = [name.strip().lower() for name in (provider.split(",") if isinstance(provider, str) else provider or ())]
    known = sorted({offer.provider.lower() for offer in offers})
    if unknown := next((name for name in names if name not in known), None):
        raise WorkloadError(f"There are no prices from {unknown!r}.{suggest(unknown, known)} Use {', '.join(known)}.")
    wanted = session.workload.gpu if "gpu" in session.pinned else None
    by_card: dict[str, list[Offer]] = {wanted: []} if wanted else {}
    for offer in offers:
        if wanted in (None, offer.gpu) and (offer.provider.lower() in names or not names):
            by_card.setdefault(offer.gpu, []).append(offer)
    if wanted and not by_card[wanted] and (budget or names):
        raise WorkloadError(f"{wanted} has no known price{' there' if names else ''}. Give one with --prices FILE.")
    return by_card


def _assumptions(job: Job, offers: Mapping[str, list[Offer]], is_built_in: bool) -> Iterator[str]:
    if not any(offers.values()):
        yield "The card has no known price, so the best is the fastest (--prices gives one)"
    elif is_built_in:
        yield "Prices are on demand; the built-in ones are undated and only indicative (--prices gives yours)"
    if job.data_parallel_only and "parallel" not in job.pinned:
        yield "For --emit, only what transformers' Trainer runs was searched: DDP and FSDP"


def _page(session: ModelSession, result: Plan, workload: Workload) -> Document:
    trace, gpu = session.trace(workload), session.gpu(workload)
    memory = memory_document(memory_of(predict(trace, gpu).fullest_program, gpu))
    return with_details(plan_document(result), memory, profile_document(profile_of(trace), "module", None))


def _samples(tokens: float | None, samples: float | None, epochs: float, workload: Workload) -> float | None:
    if tokens is None:
        return samples and samples * epochs
    tokens_per_sample = workload.new_tokens or workload.seq
    if tokens_per_sample is None:
        raise WorkloadError(f"{workload.model} takes no tokens. Give the job's size with --samples and --epochs.")
    return tokens / tokens_per_sample * epochs


def _global_batch(given: int | None, workload: Workload, pinned: frozenset[str]) -> int | None:
    """By default a power of two times whatever was pinned, so that it can be shared among GPUs."""
    if workload.mode != "train":
        if given:
            raise WorkloadError("--global-batch applies to training only. Use --batch.")
        return None
    replicas = mesh_of(workload).replicas
    unit = (workload.micro_batch if "batch" in pinned else 1) * workload.accumulate * replicas
    if given:
        if given % unit:
            raise WorkloadError(
                f"--global-batch {given} is no multiple of {unit}, which --batch, --accumulate and --gpus "
                "make together. Change one of them."
            )
        return given
    if {"batch", "accumulate"} <= pinned:
        return unit
    usual = _GLOBAL_BATCH_TOKENS / workload.seq if workload.seq else _GLOBAL_BATCH_SAMPLES
    return int(unit * 2 ** max(round(math.log2(usual / unit)), 0))
