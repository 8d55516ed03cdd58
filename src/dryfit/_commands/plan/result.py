"""The result of `plan`."""

from typing import Literal

from dryfit._results.base import Record, Result
from dryfit._workload.precision import Precision

Goal = Literal["cost", "time", "energy"]


class SetUp(Record):
    """One way to run the job. Totals are None without the job's size, and dollars are None without a price.

    `flags` give these very figures in `memory` and `speed`. `retraced` says so, and is False only in some stored plans
    of the first release. `within_error` says that this and the best plan lie within each other's range.
    """

    gpu: str
    gpus: int
    parallel: str | None
    precision: Precision
    batch: int
    accumulate: int
    checkpointing: bool
    peak_reserved_bytes: int
    samples_per_second: float
    samples_per_second_low: float
    samples_per_second_high: float
    hours: float | None
    hours_low: float | None
    hours_high: float | None
    usd: float | None
    usd_low: float | None
    usd_high: float | None
    kwh: float | None
    joules_per_sample: float
    usd_per_million_samples: float | None
    usd_per_million_tokens: float | None
    usd_per_hour: float | None
    provider: str | None
    instance: str | None
    instances: int
    price_source: str | None
    retraced: bool
    within_error: bool = False
    flags: list[str]
    warnings: list[str]

    @property
    def machine(self) -> str:
        return self.gpu if self.gpus == 1 else f"{self.gpus}x {self.gpu}"

    @property
    def method(self) -> str:
        return " ".join(filter(None, (self.precision, self.parallel, "ckpt" if self.checkpointing else None)))


class RuledOut(Record):
    """A card that has no row in the plan, and why."""

    gpu: str
    reason: str


class Change(Record):
    """A change to the job that lets it run, and the best plan with it."""

    flags: list[str]
    plan: SetUp


class Emitted(Record):
    """What --emit wrote. `command` launches the job from any folder, and `warnings` are to be read before that."""

    folder: str
    files: list[str]
    command: str
    warnings: list[str]


class Plan(Result):
    """The answer of `plan`. `plans` has the best set-up that was found for each card, the best first.

    `front` runs from `fastest` to `cheapest`, whatever the budget and the deadline. `optimality_gap` is how much better
    than `plans[0]` some set-up might be: 0 when that is proved best. `changes` are tried only when nothing fits.
    """

    format: Literal["dryfit-plan"] = "dryfit-plan"
    by: Goal
    samples: float | None
    global_batch: int | None
    budget_usd: float | None
    deadline_hours: float | None
    set_ups_searched: int
    optimality_gap: float | None
    explanation: list[str]
    plans: list[SetUp]
    cheapest: SetUp | None
    fastest: SetUp | None
    simplest: SetUp | None
    front: list[SetUp]
    ruled_out: list[RuledOut]
    changes: list[Change]
    not_included: list[str]
    emitted: Emitted | None = None
