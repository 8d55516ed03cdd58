"""The answer of `plan`."""

from typing import Literal

from dryfit._record.results import Record, Result
from dryfit._record.workload import Precision


class SetUp(Record):
    """One way to run the job. Hours and dollars are None without the job's size, and carry the speed's range."""

    gpu: str
    gpus: int
    parallel: str | None
    precision: Precision
    batch: int
    accumulate: int
    checkpointing: bool
    peak_reserved_bytes: int
    samples_per_second: float
    hours: float | None
    hours_low: float | None
    hours_high: float | None
    usd: float | None
    usd_low: float | None
    usd_high: float | None
    usd_per_million_samples: float
    usd_per_hour: float
    provider: str
    instance: str
    instances: int
    price_source: str
    flags: list[str]
    warnings: list[str]


class RuledOut(Record):
    gpu: str
    reason: str


class Plan(Result):
    format: Literal["dryfit-plan"] = "dryfit-plan"
    samples: float | None
    global_batch: int | None
    plans: list[SetUp]
    ruled_out: list[RuledOut]
