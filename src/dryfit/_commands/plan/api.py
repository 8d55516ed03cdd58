"""The function behind `dryfit plan`."""

import math
import os
from collections.abc import Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Unpack

from pydantic import Field

from dryfit._base.collector import collector_paused
from dryfit._base.errors import WorkloadError
from dryfit._base.text_file import FilePath
from dryfit._commands.memory.breakdown import memory_of
from dryfit._commands.memory.view import memory_document
from dryfit._commands.plan.answer import plan_of
from dryfit._commands.plan.candidates import Candidates
from dryfit._commands.plan.changes import changes_that_fit
from dryfit._commands.plan.config_keys import edits_for
from dryfit._commands.plan.durations import Hours, HoursOrZero
from dryfit._commands.plan.emit.chunked_loss import supports_chunked_loss
from dryfit._commands.plan.emit.options import Bucket, Checkpoint, Emit
from dryfit._commands.plan.emit.request import emit_request
from dryfit._commands.plan.emit.sizes import checkpoint_bytes, download_bytes
from dryfit._commands.plan.emit.write import emit_job
from dryfit._commands.plan.job import MAX_GPUS, Job
from dryfit._commands.plan.machines import offers_by_card
from dryfit._commands.plan.next_command import next_command
from dryfit._commands.plan.offer_options import Providers, VendorName
from dryfit._commands.plan.queries import Queries, budget_seconds
from dryfit._commands.plan.result import Goal, Plan
from dryfit._commands.plan.search import Search
from dryfit._commands.plan.size import AskedSize, size_of
from dryfit._commands.plan.view import plan_document, with_details
from dryfit._commands.profile.counts import profile_of
from dryfit._commands.profile.view import profile_document
from dryfit._console.command import command
from dryfit._console.shared_options import OUTPUT, LivePrices, Output, Prices
from dryfit._hardware.price_file import known_prices
from dryfit._hardware.prices import Offer
from dryfit._ir.experts import is_expert_stack
from dryfit._predict.effort import Effort
from dryfit._predict.generation_note import generation_notes, serve_command
from dryfit._predict.host_memory import host_bytes
from dryfit._predict.predict import predict
from dryfit._predict.predictor import Predictor
from dryfit._predict.session import Loss, ModelSession
from dryfit._predict.uneven import with_packing_saving
from dryfit._report.document import Document
from dryfit._report.output import check_destinations, write_output
from dryfit._report.progress import progress
from dryfit._workload.consumer import PREDICTED_OPTIONS, Consumer
from dryfit._workload.keywords import WorkloadOptions
from dryfit._workload.mesh import mesh_of
from dryfit._workload.option import Option
from dryfit._workload.quantities import Dollars, Quantity
from dryfit._workload.request import names_gpu_count
from dryfit._workload.trainer_support import lacks_liger
from dryfit._workload.workload import MAX_BATCH, Workload

_PLAN = Consumer("plan", honours=PREDICTED_OPTIONS, chooses_gpus=True)


_JOB_OPTIONS = (
    *("tokens", "samples", "epochs", "global_batch", "budget", "deadline", "startup", "max_gpus"),
    *("provider", "vendor", "spot", "by", "exact", "prices", "live_prices"),
)


@command(_PLAN)
def plan(  # type: ignore[misc]  # its signature has always named `data` and `tokenizer`, which are the workload's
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
        Option(
            "Samples in an optimizer step.", default="about 2^19 tokens, else 256; less if that leaves under 500 steps"
        ),
    ] = None,
    budget: Annotated[
        float | None,
        Field(gt=0, le=1e12),
        Dollars,
        Option("The most that it may cost. Alone, it sizes the job.", metavar="USD"),
    ] = None,
    deadline: Annotated[
        float | str | None, Hours, Option("Hours, or a time such as 90m, 36h or 3d.", metavar="TIME")
    ] = None,
    startup: Annotated[
        float | str | None,
        HoursOrZero,
        Option("Paid time before the first step, such as 15m.", default="10m or more, by the download", metavar="TIME"),
    ] = None,
    max_gpus: Annotated[
        int | None, Field(ge=1, le=MAX_GPUS), Option("The most GPUs to use.", default=str(MAX_GPUS))
    ] = None,
    provider: Providers = None,
    vendor: VendorName = None,
    spot: Annotated[
        bool, Option("Use the spot prices of --prices or --live-prices, and allow for interruptions.")
    ] = False,
    by: Annotated[Goal | None, Option("What to minimize.", default="cost")] = None,
    exact: Annotated[bool, Option("Prove each card's row the best, however long it takes.")] = False,
    prices: Prices = None,
    live_prices: LivePrices = False,
    emit: Emit = None,
    data: FilePath | None = None,
    checkpoint: Checkpoint = None,
    tokenizer: FilePath | None = None,
    bucket: Bucket = None,
    verbose: Annotated[bool, Option("Print every card and assumption, and not one screen.", group=OUTPUT)] = False,
    output: Output = None,
    **workload: Unpack[WorkloadOptions],
) -> Plan:
    """Find what to rent for a job, and how to run it. Any workload option that is given is kept.

    With a `budget` and no size, it finds the most tokens or samples that the budget buys.
    """
    given = {name: value for name, value in locals().items() if name in _JOB_OPTIONS}
    check_destinations(output, inputs=[model, prices, data, workload.get("hardware")])
    session = ModelSession(model, args, kwargs, loss, {**workload, "data": data, "tokenizer": tokenizer}, _PLAN)
    check_destinations(output, inputs=session.files)
    asked_size = AskedSize(tokens, samples, epochs, global_batch, bool(budget), bool(deadline))
    asked_size.check(may_be_implied=bool(session.config or session.workload.data))
    _check_gpu_limit(session, max_gpus)
    _check_global_batch_is_reachable(session, global_batch)
    request = emit_request(session, emit, checkpoint=checkpoint, bucket=bucket)
    price_list = known_prices(prices, live_prices, session.gpus, spot=spot)
    card = session.workload.gpu if "gpu" in session.pinned else None
    offers = offers_by_card(price_list.offers, session.gpus, card, provider, vendor)
    if budget and not any(offers.values()):
        raise WorkloadError(f"{card} has no known price. Give one with --prices FILE, or drop --budget.")

    with collector_paused():
        with progress("Tracing the model"):
            reference = session.reference_trace(folded=True)
        asked, spec = reference.workload, request.spec if request else session.spec
        size, is_training = size_of(asked_size, session, asked), asked.mode == "train"
        is_language_model = spec.kind == "config" and not loss and supports_chunked_loss(reference)
        job = Job(
            asked,
            session.pinned,
            size.global_batch,
            size.samples,
            by=by or "cost",
            budget_usd=None if budget is None else float(budget),
            deadline_hours=None if deadline is None else float(deadline),
            max_gpus=max_gpus or MAX_GPUS,
            data_parallel_only=request is not None,
            is_on_own_machine={"gpu", "gpus"} <= session.pinned and not (budget or provider or spot or startup),
            may_chunk_loss=is_language_model and is_training and "chunked_loss" not in session.pinned,
            is_language_model=is_language_model and not lacks_liger(asked.trainer, spec.content.get("model_type")),
            experts=next((p.spec.shape[0] for p in reference.parameters if is_expert_stack(p)), 0),
            given=session.workload,
            startup_hours=None if startup is None else float(startup),
            download_bytes=download_bytes(reference, spec),
            checkpoint_bytes=checkpoint_bytes(reference, asked) if is_training else 0,
            host_bytes=cache(partial(host_bytes, reference)) if is_training else None,
        )
        notes = [*size.assumptions, *_assumptions(job, offers), *session.assumptions, *reference.assumptions]
        notes += generation_notes(asked)
        warnings = [*session.warnings, *reference.warnings, *price_list.warnings]
        result, lead = _searched(
            session, job, offers, math.inf if exact else budget_seconds(reference), notes, warnings
        )

    if lead is not None:
        result = result.model_copy(update={"edits": edits_for(session, lead.workload)})
    if request is not None and lead is not None:
        emitted = emit_job(request, result, lead.workload, reference, lead.offer)
        warnings = list(dict.fromkeys([*emitted.warnings, *result.warnings]))
        result = result.model_copy(update={"emitted": emitted, "warnings": warnings})
    elif request is not None:
        result = result.model_copy(update={"warnings": ["With no plan, --emit wrote nothing", *result.warnings]})
    elif lead is not None and isinstance(model, str | os.PathLike):
        result = result.model_copy(
            update={"next_command": next_command(session, os.fspath(model), given, lead.workload)}
        )
    result = result.model_copy(update={"verbose": verbose, "serve_command": serve_command(session, reference)})
    has_page = output is not None and Path(output).suffix.lower() == ".html"
    write_output(
        output, result, lambda _: _page(session, result, lead.workload) if has_page and lead else plan_document(result)
    )
    return result


class _Lead(NamedTuple):
    """The recommended set-up. `offer` is None unless it can be rented as it is."""

    workload: Workload
    offer: Offer | None


def _searched(
    session: ModelSession,
    job: Job,
    offers: Mapping[str, list[Offer]],
    effort_budget: float,
    notes: list[str],
    warnings: list[str],
) -> tuple[Plan, _Lead | None]:
    with progress("Searching", None if math.isinf(effort_budget) else effort_budget) as advance:
        predictor = Predictor(session, Effort(advance))
        search = Search(Candidates(job, predictor, offers), predictor)
        if job.budget_usd and len(search.fits) and not search.candidates.has_price.any():
            machine = search.candidates.machines[0]
            what = f"{machine.gpus} of {machine.gpu.id} together have no known price"
            raise WorkloadError(f"{what}. Give one with --prices FILE, or drop --budget.")
        queries = Queries(search)
        queries.pursue(effort_budget)
        result, row = plan_of(search, queries, notes, warnings)
        if not result.front and not search.is_budget_too_small:
            changes, more_warnings = changes_that_fit(predictor, job, offers, effort_budget)
            result = result.model_copy(update={"changes": changes, "warnings": result.warnings + more_warnings})
    if row is None:
        return session.with_lengths(result), None
    machine, lead = search.candidates.machines[row], search.candidates.workload(row)
    result = with_packing_saving(session.with_lengths(result, lead.micro_batch), lead, predictor.speed)
    return result, _Lead(lead, machine.offer if machine.is_rented_whole else None)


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


def _assumptions(job: Job, offers: Mapping[str, list[Offer]]) -> Iterator[str]:
    if not any(offers.values()):
        yield "The card has no known price, so the best is the fastest (--prices gives one)"
    if job.data_parallel_only and job.workload.trainer == "plain" and "parallel" not in job.pinned:
        yield "For --emit, only what transformers' Trainer runs was searched: DDP and FSDP"


def _page(session: ModelSession, result: Plan, workload: Workload) -> Document:
    trace, gpu = session.trace(workload), session.gpu(workload)
    memory = memory_document(memory_of(predict(trace, gpu).fullest_program, gpu))
    return with_details(plan_document(result), memory, profile_document(profile_of(trace), "module", None))
