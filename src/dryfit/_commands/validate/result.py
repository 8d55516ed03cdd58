"""The result of `validate`."""

from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from dryfit._results.base import Answer, Record
from dryfit._results.machine import Machine

Figure = Literal["peak_allocated_bytes", "peak_reserved_bytes", "capacity_bytes", "step_seconds"]
Status = Literal["done", "out of memory", "failed", "timed out", "interrupted"]


class Check(Record):
    """One predicted figure beside its measurement. `error` is predicted / measured - 1.

    `low` and `high` are the range that dryfit claimed for the measurement. `risks_false_fit` is set where memory is
    outside it on the side that could make dryfit say "fits" of a run that does not.
    """

    name: str
    figure: Figure
    predicted: PositiveFloat
    measured: PositiveFloat
    error: float
    low: PositiveFloat
    high: PositiveFloat
    in_range: bool
    risks_false_fit: bool


class CheckRun(Record):
    """What a check ran and how it ended. `seconds` are the raw timings of its steps.

    `is_false_fit` is set if it ran out of memory, and no other program had taken any since it was sized.
    """

    name: str
    status: Status
    reason: str
    is_false_fit: bool
    model: str
    flags: list[str]
    compute_dtype: str
    predicted_peak_bytes: NonNegativeInt  # reserved
    predicted_seconds_by_kind: dict[str, NonNegativeFloat]
    seconds: list[PositiveFloat]


class SkippedCheck(Record):
    name: str
    reason: str


class Validation(Answer):
    """How right dryfit is on one machine. `card` is the specification that it predicted for, as in a hardware file."""

    format: Literal["dryfit-validation"] = "dryfit-validation"
    device: str
    machine: Machine
    card: dict[str, Any]
    calibration_date: str | None = None  # of the calibration that its times rest on
    date: str
    elapsed_seconds: NonNegativeFloat
    interrupted: bool
    checks: list[Check]
    runs: list[CheckRun]
    skipped: list[SkippedCheck]
