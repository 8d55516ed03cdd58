"""plan."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from pydantic import BaseModel, ConfigDict, Field, field_validator
from pydantic_core import PydanticCustomError

from dryfit._base.collector import collector_paused
from dryfit._base.errors import WorkloadError, suggest
from dryfit._base.files import check_new_folder, new_folder
from dryfit._commands.memory.breakdown import memory_of
from dryfit._commands.memory.remedies import SUGGESTED_LORA_RANK
from dryfit._commands.memory.view import memory_document
from dryfit._commands.plan.answer import plan_of, set_up_of
from dryfit._commands.plan.candidates import Candidates
from dryfit._commands.plan.launch_files import check_launchable, launch_files
from dryfit._commands.plan.outcomes import Outcomes
from dryfit._commands.plan.result import Change, Goal, Plan
from dryfit._commands.plan.search import Search
from dryfit._commands.plan.sketches import Sketches
from dryfit._commands.plan.space import MAX_GPUS, Job
from dryfit._commands.plan.view import plan_document, with_details
from dryfit._commands.profile.counts import profile_of
from dryfit._commands.profile.view import profile_document
from dryfit._hardware.price_file import PriceFiles, known_prices
from dryfit._hardware.prices import Offer
from dryfit._predict.evaluator import Evaluator
from dryfit._predict.session import Loss, ModelSession
from dryfit._predict.stepping import Step
from dryfit._report.document import Document
from dryfit._report.output import Destination, check_destinations, write_output
from dryfit._workload.mesh import mesh_of
from dryfit._workload.workload import MAX_BATCH, Workload, WorkloadOptions, parse_options

_GLOBAL_BATCH_TOKENS = 2**19
_GLOBAL_BATCH_SAMPLES = 256
_UNITS = {"m min mins minute minutes": 1 / 60, "h hr hrs hour hours": 1, "d day days": 24, "w week weeks": 168}
_HOURS = {"": 1.0} | {name: hours for names, hours in _UNITS.items() for name in names.split()}


class _Options(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    tokens: float | None = Field(default=None, gt=0, le=1e20)
    samples: float | None = Field(default=None, gt=0, le=1e20)
    epochs: float | None = Field(default=None, gt=0, le=1e9)
    global_batch: int | None = Field(default=None, ge=1, le=MAX_BATCH)
    budget: float | None = Field(default=None, gt=0, le=1e12)
    deadline: float | None = Field(default=None, gt=0, le=1e9)
    max_gpus: int = Field(default=MAX_GPUS, ge=1, le=MAX_GPUS)
    by: Goal = "cost"

    @field_validator("deadline", mode="before")
    @classmethod
    def _in_hours(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        parts = re.findall(r"(\d*\.?\d+)\s*([a-z]*)|\S", value.lower())
        if (
            not parts
            or not all(number and unit in _HOURS for number, unit in parts)
            or ("" in dict(parts).values() and len(parts) > 1)
        ):
            raise PydanticCustomError("deadline", "it should be hours, or a time such as 90m, 36h, 3d or 1d12h")
        return sum(float(number) * _HOURS[unit] for number, unit in parts)


def plan(
    model: object,
    *,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    loss: Loss | None = None,
    tokens: float | None = None,
    samples: float | None = None,
    epochs: float | None = None,
    global_batch: int | None = None,
    budget: float | None = None,
    deadline: float | str | None = None,
    max_gpus: int | None = None,
    provider: str | Sequence[str] | None = None,
    by: Goal | None = None,
    exact: bool = False,
    prices: PriceFiles = None,
    live_prices: bool = False,
    emit: Destination = None,
    output: Destination = None,
    **workload: Unpack[WorkloadOptions],
) -> Plan:
    """Finds each card's best set-up that fits, the best first. Any workload option that is given is kept.

    `budget` is in dollars. `deadline` is in hours, or a text such as "3d". `emit` gets the files that run the best one.
    """
    size = {"tokens": tokens, "samples": samples, "epochs": epochs, "global_batch": global_batch}
    options = parse_options(_Options, size | {"budget": budget, "deadline": deadline, "max_gpus": max_gpus, "by": by})
    _check(options)
    check_destinations(output, inputs=[model, prices, workload.get("hardware")])
    session = ModelSession(model, args, kwargs, loss, workload)
    if emit is not None:
        check_new_folder(emit, "--emit")
        check_launchable(session.workload)
    price_list = known_prices(prices, live_prices, session.gpus)
    offers = _offers_by_card(session, price_list.offers, provider, options)
    with collector_paused():
        reference = session.reference_trace(shallow=True)
        job = Job(
            reference.workload,
            session.pinned,
            _global_batch(options, reference.workload, session.pinned),
            _samples(options, reference.workload),
            by=options.by,
            budget_usd=options.budget,
            deadline_hours=options.deadline,
            max_gpus=options.max_gpus,
            data_parallel_only=emit is not None,
        )
        notes = [*reference.assumptions, *_assumptions(job, offers, prices is None and not live_prices)]
        result, best = plan_of(_search(session, job, offers, exact), notes, [*reference.warnings, *price_list.warnings])
        if not result.front:
            result = result.model_copy(update={"changes": list(_changes(session, job, offers))})
    if emit is not None and best is None:
        result = result.model_copy(update={"warnings": [*result.warnings, "With no plan, --emit wrote nothing"]})
    if emit is not None and best is not None:
        with new_folder(emit) as folder:
            for name, text in launch_files(result, best, session.spec).items():
                (folder / name).write_text(text, encoding="utf-8")
            (folder / "launch.sh").chmod(0o755)
    has_page = output is not None and Path(output).suffix.lower() == ".html"
    write_output(output, result, lambda _: _page(session, result, best) if has_page and best else plan_document(result))
    return result


def _check(options: _Options) -> None:
    if options.tokens and options.samples:
        raise WorkloadError("--tokens and --samples both give the job's size. Keep one.")
    for name in ("epochs", "budget", "deadline"):
        if getattr(options, name) and not (options.tokens or options.samples):
            needed = "the size of one epoch" if name == "epochs" else "the job's size"
            raise WorkloadError(f"--{name} needs {needed}. Add --samples or --tokens.")


def _offers_by_card(
    session: ModelSession, offers: list[Offer], provider: str | Sequence[str] | None, options: _Options
) -> dict[str, list[Offer]]:
    """A card that was named and has no price is one's own."""
    names = [name.strip().lower() for name in (provider.split(",") if isinstance(provider, str) else provider or ())]
    known = sorted({offer.provider.lower() for offer in offers})
    if unknown := next((name for name in names if name not in known), None):
        raise WorkloadError(f"There are no prices from {unknown!r}.{suggest(unknown, known)} Use {', '.join(known)}.")
    if mesh_of(session.workload).gpus > options.max_gpus and "gpus" in session.pinned:
        raise WorkloadError(f"--gpus is more than the {options.max_gpus} that plan may use. Lower it.")
    wanted = session.workload.gpu if "gpu" in session.pinned else None
    by_card: dict[str, list[Offer]] = {wanted: []} if wanted else {}
    for offer in offers:
        if wanted in (None, offer.gpu) and (offer.provider.lower() in names or not names):
            by_card.setdefault(offer.gpu, []).append(offer)
    if wanted and not by_card[wanted] and (options.budget or names):
        raise WorkloadError(f"{wanted} has no known price{' there' * bool(names)}. Give one with --prices FILE.")
    return by_card


def _assumptions(job: Job, offers: Mapping[str, list[Offer]], is_built_in: bool) -> Iterator[str]:
    if not any(offers.values()):
        yield "The card has no known price, so the best is the fastest (--prices gives one)"
    elif is_built_in:
        yield "Prices are on demand; the built-in ones are undated and only indicative (--prices gives yours)"
    if job.data_parallel_only and "parallel" not in job.pinned:
        yield "For --emit, only what transformers' Trainer runs was searched: DDP and FSDP"


def _search(session: ModelSession, job: Job, offers: Mapping[str, list[Offer]], exact: bool = False) -> Search:
    sketches = Sketches(lambda workload: session.trace(workload, shallow=True), batch_is_fixed="batch" in job.pinned)
    candidates = Candidates(job, sketches)
    candidates.add_cards(session.gpus, offers)
    return Search(candidates, Outcomes(Evaluator(session.trace, session.gpus), session.cache), exact=exact)


def _changes(session: ModelSession, job: Job, offers: Mapping[str, list[Offer]]) -> Iterator[Change]:
    """Changes to what is learned, which the search itself never makes."""
    asked = job.workload
    trains_all = asked.mode == "train" and not asked.lora
    changes: list[dict[str, Any]] = [{"optimizer": "adamw-8bit"}] * (trains_all and asked.optimizer.startswith("adam"))
    changes += [{"chunked_loss": True}] * (asked.mode == "train" and not asked.chunked_loss and bool(asked.seq))
    changes += [{"seq": asked.seq // 2}, {"seq": asked.seq // 4}] if asked.seq and asked.seq >= 4 else []
    changes += [{"lora": SUGGESTED_LORA_RANK}] * trains_all
    changes += [{"quant": "nf4"} | ({"lora": SUGGESTED_LORA_RANK} if trains_all else {})] * (not asked.quant)
    helped: set[str] = set()
    for fields in changes:
        if fields.keys() <= helped:
            continue
        samples = job.samples and job.samples * (asked.seq / fields["seq"] if "seq" in fields and asked.seq else 1)
        changed = job._replace(workload=asked.replace(**fields), samples=samples, budget_usd=None, deadline_hours=None)
        search = _search(session, changed, offers)
        if best := search.best(search.candidates.everything(), job.by, must_retrace=True):
            helped |= fields.keys() - {"lora"}
            yield Change(flags=Workload(model="").replace(**fields).flags(), plan=set_up_of(search, best.candidate))


def _page(session: ModelSession, result: Plan, workload: Workload) -> Document:
    trace, gpu = session.trace(workload), session.gpu(workload)
    memory = memory_document(memory_of(Step(trace, gpu).fullest_program, gpu))
    return with_details(plan_document(result), memory, profile_document(profile_of(trace), "module", None))


def _samples(size: _Options, workload: Workload) -> float | None:
    if size.tokens is None:
        return size.samples and size.samples * (size.epochs or 1)
    tokens_per_sample = workload.new_tokens or workload.seq
    if tokens_per_sample is None:
        raise WorkloadError(f"{workload.model} takes no tokens. Give the job's size with --samples and --epochs.")
    return size.tokens / tokens_per_sample * (size.epochs or 1)


def _global_batch(size: _Options, workload: Workload, pinned: frozenset[str]) -> int | None:
    """By default a power of two times whatever was pinned, so that it can be shared among GPUs."""
    if workload.mode != "train":
        if size.global_batch:
            raise WorkloadError("--global-batch applies to training only. Use --batch.")
        return None
    replicas = mesh_of(workload).replicas
    unit = (workload.micro_batch if "batch" in pinned else 1) * workload.accumulate * replicas
    if size.global_batch:
        if size.global_batch % unit:
            raise WorkloadError(
                f"--global-batch {size.global_batch} is no multiple of {unit}, which --batch, --accumulate and --gpus "
                "make together. Change one of them."
            )
        return size.global_batch
    if {"batch", "accumulate"} <= pinned:
        return unit
    usual = _GLOBAL_BATCH_TOKENS / workload.seq if workload.seq else _GLOBAL_BATCH_SAMPLES
    return int(unit * 2 ** max(round(math.log2(usual / unit)), 0))
