"""The result of `correct`, which --hardware takes: for each card, what a user's own runs say of the predictions."""

from importlib.metadata import version
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from dryfit._results.base import Answer, Record
from dryfit._results.calibration import Calibration

MAX_FACTOR = 20
MAX_WITHHELD_SHARE = 0.9
IS_CORRECTED = "is corrected by"
_LEAST_SHOWN_SHARE = 0.0005
Factor = Annotated[float, Field(ge=1 / MAX_FACTOR, le=MAX_FACTOR)]


class TimeFactors(Record):
    """What each part of a predicted time is multiplied by. Time on links and in offloading is left as it is."""

    matmul_16_bit: Factor = 1.0
    matmul_fp32: Factor = 1.0
    convolution_16_bit: Factor = 1.0
    convolution_fp32: Factor = 1.0
    attention: Factor = 1.0
    other_kernels: Factor = 1.0
    host: Factor = 1.0


def time_part(kind: str, dtype: str) -> str | None:
    """Return the field of TimeFactors that corrects this kind of time, or None if none does."""
    if kind in ("matmul", "convolution"):
        return f"{kind}_{'fp32' if dtype in ('float32', 'float64') else '16_bit'}"
    if kind in ("attention", "host"):
        return kind
    return None if kind in ("communication", "offload") else "other_kernels"


class Correction(Record):
    """One card's correction. Memory can only be withheld, so that no correction makes anything fit."""

    runs: PositiveInt
    time_factors: TimeFactors
    withheld_share: Annotated[float, Field(ge=0, le=MAX_WITHHELD_SHARE)]  # of what the allocator could reserve
    dryfit_version: str | None = None  # whose predictions the factors multiply

    def note(self, gpu_name: str) -> str:
        factors = self.time_factors.model_dump().values()
        changes = f"its times are multiplied by {min(factors):.2f} to {max(factors):.2f}"
        if self.withheld_share >= _LEAST_SHOWN_SHARE:
            changes += f", and {self.withheld_share:.1%} of its memory is withheld and counted as context"
        if self.dryfit_version not in (None, version("dryfit")):
            changes += f". That was fitted to the predictions of dryfit {self.dryfit_version}, so measure again"
        return f"The {gpu_name} {IS_CORRECTED} {self.runs} of your own runs: {changes}"


class CorrectingRun(Record):
    """A measured step beside its prediction, before the correction and after."""

    name: str
    measured_seconds: Annotated[float, Field(gt=0)]
    predicted_seconds: float
    corrected_seconds: float


class CorrectedCard(Record):
    """`card` has the fields of a hardware file. `calibration` is the one that its times rest on, if any."""

    card: dict[str, Any]
    calibration: Calibration | None
    correction: Correction
    timed_runs: list[CorrectingRun]


class Corrections(Answer):
    format: Literal["dryfit-corrections"] = "dryfit-corrections"
    cards: list[CorrectedCard]
