"""Predicts each model's throughput on a system of several cards of one kind."""

from typing import Any, NamedTuple

from dryfit._base.errors import ModelError, WorkloadError
from dryfit._commands.rank.result import System
from dryfit._hardware.gpus import Gpu
from dryfit._hardware.prices import Offer
from dryfit._predict.predictor import SEARCHED_COUNTS, SPARE_MEMORY, Predictor, suited_precision
from dryfit._predict.uneven import is_uneven
from dryfit._results.speed import Speed
from dryfit._workload.mesh import resolved
from dryfit._workload.workload import Workload

_MAX_BATCH = 256
_MAX_TOKENS = 2**14  # in a micro-batch; more makes no card faster


class RankedModel(NamedTuple):
    """A model that the systems are ranked on.

    `workload` is the requested one with the model's defaults filled in. `pinned` names the options that the user set.
    """

    workload: Workload
    pinned: frozenset[str]
    predictor: Predictor


def cheapest_offer(offers: list[Offer], gpu_id: str, count: int) -> Offer | None:
    matching = (offer for offer in offers if (offer.gpu, offer.gpus) == (gpu_id, count))
    return min(matching, key=lambda offer: offer.usd_per_hour, default=None)


def predicted_system(gpu: Gpu, count: int, ranked_models: dict[str, RankedModel], offers: list[Offer]) -> System:
    """Return a system of `count` GPUs, with each model's predicted throughput and the cheapest rental offer."""
    offer = cheapest_offer(offers, gpu.id, count)
    outcomes = {name: _best_speed(model, gpu, count) for name, model in ranked_models.items()}
    speeds = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, Speed)}

    def throughput(seconds_field: str) -> dict[str, Any]:
        rates = {n: s.samples_per_second * s.step_seconds / getattr(s, seconds_field) for n, s in speeds.items()}
        return dict.fromkeys(ranked_models) | rates

    return System(
        name=gpu.id if count == 1 else f"{count}x {gpu.id}",
        gpu=gpu.id,
        gpus=count,
        watts=gpu.watts * count,
        purchase_usd=gpu.purchase_usd and gpu.purchase_usd * count,
        usd_per_hour=offer.usd_per_hour if offer else None,
        price_source=f"{offer.provider}, from {offer.source}" if offer else None,
        price_date=offer.date if offer else None,
        price_no_later_than=offer.no_later_than if offer else None,
        throughput=throughput("step_seconds"),
        throughput_low=throughput("step_seconds_high"),
        throughput_high=throughput("step_seconds_low"),
        flags={n: ranked_models[n].predictor.session.flags(s.workload, SEARCHED_COUNTS) for n, s in speeds.items()},
        notes={name: outcome for name, outcome in outcomes.items() if isinstance(outcome, str)},
    )


def _best_speed(model: RankedModel, gpu: Gpu, count: int) -> Speed | str:
    """Return the speed at the largest power-of-two batch that fits, or the reason that the model cannot run.

    Replicating the model is tried first, and then sharding it.
    """
    asked, pinned, predictor = model
    workload = asked.replace(gpu=gpu.id, gpus=count)
    if "precision" not in pinned:
        workload = workload.replace(precision=suited_precision(workload, gpu, is_adapter=predictor.session.is_adapter))
    limit = _MAX_BATCH if workload.mode == "generate" else min(_MAX_BATCH, _MAX_TOKENS // (workload.seq or 1))
    batches = [workload.batch] if "batch" in pinned else [2**power for power in range(max(limit, 1).bit_length())]
    kinds = [None] if count == 1 else ["ddp", "fsdp" if workload.mode == "train" else "tensor"]
    for parallel in [workload.parallel] if "parallel" in pinned and count > 1 else kinds:
        candidates = [workload.replace(parallel=parallel, batch=batch) for batch in batches]
        try:
            gpu.check_supports(workload)
            best = _largest_batch(predictor, candidates, 0.0 if "batch" in pinned else SPARE_MEMORY)
        except WorkloadError as error:
            if parallel == "tensor" and "parallel" not in pinned:
                continue
            return str(error).partition(". ")[0]
        if best is not None:
            speed = predictor.speed(best)
            return speed.model_copy(update={"workload": resolved(best)}) if is_uneven(best) else speed
    return "does not fit"


def _largest_batch(predictor: Predictor, candidates: list[Workload], spare_share: float) -> Workload | None:
    """Return the last candidate that fits. Their batches rise, and it stops at the first that is too large."""
    fitting, failure = None, None
    for workload in candidates:
        try:
            footprint = predictor.footprint(workload, spare_share)
            if footprint is None or not footprint.fits:
                return fitting
            fitting = workload
        except ModelError as error:  # batch norm, for one, cannot train on a single sample
            failure = failure or error
    if fitting is None and failure is not None:
        raise failure
    return fitting
