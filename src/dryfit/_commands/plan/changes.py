"""Finds the changes to a job that would let it fit, for when nothing does."""

from collections.abc import Iterator, Mapping
from typing import Any

from dryfit._commands.memory.savings import suggested_adapters, suggested_quant
from dryfit._commands.plan.answer import set_up_of
from dryfit._commands.plan.candidates import Candidates
from dryfit._commands.plan.config_keys import edits_for
from dryfit._commands.plan.job import Job
from dryfit._commands.plan.result import Change
from dryfit._commands.plan.search import FIRST_FIT, Search
from dryfit._hardware.prices import Offer
from dryfit._ir.quantization_facts import checkpoint_method
from dryfit._predict.predictor import Predictor
from dryfit._predict.uneven import is_uneven
from dryfit._report.progress import progress
from dryfit._workload.trainer_support import objections
from dryfit._workload.workload import Workload

_SHARE_FOR_EACH, _SHARE_FOR_ALL = 0.15, 1.2  # of the budget that the job's own search had


def changes_that_fit(
    predictor: Predictor, job: Job, offers: Mapping[str, list[Offer]], budget_seconds: float
) -> tuple[list[Change], list[str]]:
    """Return the changes that help, each with the first plan that fits, and a warning if some were not tried."""
    asked, effort = job.workload, predictor.effort
    is_quantized = bool(asked.quant or checkpoint_method(predictor.session.reference_trace(folded=True)))
    known = set(objections(asked))
    to_try = [
        fields
        for fields in _changes_to_try(asked, predictor.session.is_adapter, is_quantized)
        if known.issuperset(objections(asked.replace(**fields).without({"gpus", "parallel", "offload"})))
    ]
    end_seconds = effort.seconds + _SHARE_FOR_ALL * budget_seconds
    changes, helped = list[Change](), set[str]()
    with progress("Trying what would make it fit", len(to_try)) as advance:
        for fields in to_try:
            advance(1)
            if fields.keys() <= helped:
                continue
            if effort.seconds > end_seconds:
                return changes, ["The search's budget ended before it had tried every change; --exact tries them all"]
            tokens_share = fields["seq"] / asked.seq if "seq" in fields and not is_uneven(asked) else 1
            samples = job.samples and job.samples / tokens_share
            changed = job._replace(
                workload=asked.replace(**fields), samples=samples, budget_usd=None, deadline_hours=None
            )
            search = Search(Candidates(changed, predictor, offers), predictor)
            row = search.pursue(search.within_limits(), FIRST_FIT, effort.seconds + _SHARE_FOR_EACH * budget_seconds)
            if row is not None:
                helped |= fields.keys() - {"lora", "lora_targets"}
                flags = Workload(model="").replace(**fields).flags()
                edits = edits_for(predictor.session, search.candidates.workload(row))
                changes.append(Change(flags=flags, plan=set_up_of(search, row), edits=edits))
    return changes, []


def _changes_to_try(asked: Workload, is_adapter: bool, is_quantized: bool) -> Iterator[dict[str, Any]]:
    """Yield changes to what is learned, which the search itself never makes."""
    trains_all = asked.mode == "train" and not (asked.lora or is_adapter)
    if trains_all and asked.optimizer.startswith("adam"):
        yield {"optimizer": "adamw-8bit"}
    if asked.mode == "train" and asked.seq and not asked.chunked_loss and asked.trainer == "plain":
        yield {"chunked_loss": True}
    if asked.seq and asked.seq >= 4:
        yield from ({"seq": asked.seq // 2}, {"seq": asked.seq // 4})
    lora, quant = suggested_adapters(asked), suggested_quant(asked)
    if trains_all:
        yield lora
    if not is_quantized:
        yield lora | quant if trains_all else quant
