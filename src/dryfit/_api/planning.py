"""plan."""

import math
from typing import Any, Unpack

from pydantic import BaseModel, ConfigDict, Field

from dryfit._api.subject import Loss, Subject
from dryfit._formats.price_file import PriceFiles, known_prices
from dryfit._hardware.prices import Offer
from dryfit._record.calibration import LOCAL
from dryfit._record.errors import WorkloadError
from dryfit._record.parallel import mesh_of
from dryfit._record.plan_result import Plan, RuledOut, SetUp
from dryfit._record.results import basis_of
from dryfit._record.workload import MAX_BATCH, Workload, WorkloadOptions, parse_options
from dryfit._report.output import Destination, check_destination, write_output
from dryfit._report.plan_report import plan_document
from dryfit._search.evaluator import SPARE_MEMORY, Evaluator
from dryfit._search.planner import Job, Planner

_GLOBAL_BATCH_TOKENS = 2**19
_GLOBAL_BATCH_SAMPLES = 256


class _Size(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    tokens: float | None = Field(default=None, gt=0, le=1e20)
    samples: float | None = Field(default=None, gt=0, le=1e20)
    epochs: float | None = Field(default=None, gt=0, le=1e9)
    global_batch: int | None = Field(default=None, ge=1, le=MAX_BATCH)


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
    prices: PriceFiles = None,
    live_prices: bool = False,
    output: Destination = None,
    **workload: Unpack[WorkloadOptions],
) -> Plan:
    """Finds each priced card's cheapest set-up that fits, and sorts them by cost. Any option that is given is kept."""
    size = parse_options(_Size, {"tokens": tokens, "samples": samples, "epochs": epochs, "global_batch": global_batch})
    if size.tokens and size.samples:
        raise WorkloadError("--tokens and --samples both give the job's size. Keep one.")
    if size.epochs and not (size.tokens or size.samples):
        raise WorkloadError("--epochs needs the size of one epoch. Add --samples or --tokens.")
    check_destination(output)
    subject = Subject(model, args, kwargs, loss, workload)
    price_list = known_prices(prices, live_prices, subject.gpus)
    wanted_gpu = subject.workload.gpu if "gpu" in subject.pinned else None
    offers = [offer for offer in price_list.offers if wanted_gpu in (None, offer.gpu)]
    if not offers and wanted_gpu == LOCAL:
        offers = [
            Offer(gpu=LOCAL, gpus=1, usd_per_hour=0, provider="local", instance="this machine", source="no price")
        ]
    if not offers:
        raise WorkloadError(f"{wanted_gpu} has no known price. Give one with --prices FILE, or use `dryfit speed`.")

    reference = subject.reference_trace()
    asked = reference.workload
    job = Job(reference, subject.pinned, _global_batch(size, asked, subject.pinned), _samples(size, asked))
    planner = Planner(job, Evaluator(subject.trace, subject.gpus))
    cards = dict.fromkeys(offer.gpu for offer in offers)
    outcomes = [planner.best_for(card, [offer for offer in offers if offer.gpu == card]) for card in cards]
    plans = sorted((o for o in outcomes if isinstance(o, SetUp)), key=lambda plan: plan.usd_per_million_samples)
    result = Plan(
        workload=asked,
        assumptions=[
            *reference.assumptions,
            f"Each plan leaves {SPARE_MEMORY:.0%} of the card spare. Data loading and idle time are not included",
            "Prices are on demand; the built-in ones are undated and only indicative (--prices gives yours)",
        ],
        warnings=[*reference.warnings, *price_list.warnings],
        basis=basis_of(predicted=("peak_reserved_bytes", "samples_per_second", "hours", "usd")),
        samples=job.samples,
        global_batch=job.global_batch,
        plans=plans,
        ruled_out=[outcome for outcome in outcomes if isinstance(outcome, RuledOut)],
    )
    write_output(output, result, lambda: plan_document(result))
    return result


def _samples(size: _Size, workload: Workload) -> float | None:
    if size.tokens is None:
        return size.samples and size.samples * (size.epochs or 1)
    tokens_per_sample = workload.new_tokens or workload.seq
    if tokens_per_sample is None:
        raise WorkloadError(f"{workload.model} takes no tokens. Give the job's size with --samples and --epochs.")
    return size.tokens / tokens_per_sample * (size.epochs or 1)


def _global_batch(size: _Size, workload: Workload, pinned: frozenset[str]) -> int | None:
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
