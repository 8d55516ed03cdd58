"""Full estimates of set-ups, as `memory` and `speed` make them."""

from collections.abc import Callable
from contextlib import suppress

from pydantic import ValidationError

from dryfit._base.cache import Cache
from dryfit._base.errors import DryfitError
from dryfit._ir.flops import USER_RULES
from dryfit._predict.evaluator import SPARE_MEMORY, Evaluator
from dryfit._results.base import Record
from dryfit._results.speed import Bound
from dryfit._workload.mesh import mesh_of
from dryfit._workload.workload import Workload


class Outcome(Record):
    """`spread` is the factor to either end of the range. One that cannot run does not fit, and has a `failure`."""

    fits: bool = False
    peak_reserved_bytes: int = 0
    step_seconds: float = 1.0
    spread: float = 1.0
    joules_per_sample: float = 0.0
    mfu: float = 0.0
    bubble: float | None = None
    shares: dict[Bound, float] = {}  # noqa: RUF012  (pydantic copies it)
    warnings: list[str] = []  # noqa: RUF012
    failure: str = ""


class Outcomes:
    def __init__(self, evaluator: Evaluator, cache: Cache | None) -> None:
        self._evaluator, self._cache = evaluator, None if USER_RULES else cache
        self._known: dict[Workload, Outcome] = {}

    def of(self, make_workload: Callable[[], Workload]) -> Outcome:
        try:
            workload = _one_replica(make_workload())
        except DryfitError as error:
            return Outcome(failure=str(error))
        if workload not in self._known:
            self._known[workload] = self._cached(workload)
        return self._known[workload]

    def _cached(self, workload: Workload) -> Outcome:
        gpu = self._evaluator.gpus[workload.gpu or ""]
        if self._cache is None or gpu.calibration:
            return self._estimated(workload)
        key = ("outcome", workload.model_dump_json(), gpu.model_dump_json())
        with suppress(ValidationError):
            return Outcome.model_validate_json(self._cache.get(key) or "")
        outcome = self._estimated(workload)
        self._cache.put(key, outcome.model_dump_json())
        return outcome

    def _estimated(self, workload: Workload) -> Outcome:
        try:
            footprint = self._evaluator.footprint(workload, SPARE_MEMORY)
            if not footprint.fits:
                return Outcome(peak_reserved_bytes=footprint.peak_reserved_bytes)
            speed = self._evaluator.speed(workload)
        except DryfitError as error:  # batch norm, for one, cannot train on a single sample
            return Outcome(failure=str(error))
        return Outcome(
            fits=True,
            peak_reserved_bytes=footprint.peak_reserved_bytes,
            spread=speed.step_seconds_high / speed.step_seconds,
            shares={bound: seconds / speed.step_seconds for bound, seconds in speed.seconds_by_bound.items()},
            **speed.model_dump(include={"step_seconds", "joules_per_sample", "mfu", "bubble", "warnings"}),
        )


def _one_replica(workload: Workload) -> Workload:
    """Outside training, replicas never meet. A pipeline's links depend on how many lie between its stages."""
    mesh = mesh_of(workload)
    if workload.mode == "train" or mesh.pipeline > 1 or mesh.in_one_process:
        return workload
    alone = mesh._replace(replicate=1)
    return workload.replace(gpus=alone.gpus, parallel=alone.spelled())
