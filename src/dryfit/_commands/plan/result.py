"""The result of `plan`."""

from typing import Literal

from dryfit._results.base import Record, Result
from dryfit._results.config_edit import ConfigEdit
from dryfit._workload.precision import Precision

Goal = Literal["cost", "time", "energy"]


class SetUp(Record):
    """One way to run the job. Totals are None without the job's size, and dollars are None without a price.

    `flags` give the same memory and `samples_per_second` in `memory` and `speed`. `retraced` says so, and is False
    only in some stored plans of the first release. `hours` and `usd` cover start-up, whole steps and spot
    interruptions; the prices for a million samples or tokens are those of the steady run.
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
    within_error: bool = False  # this and the plan's `best` lie in each other's range
    is_measured: bool | None = None  # the time model has measured runs of this kind on this GPU
    microbatches: int | None = None  # of a pipeline
    chunked_loss: bool = False
    recompute: str | None = None
    loss_kernel: str | None = None
    fused_kernels: bool = False
    sequence_parallel: bool = False
    offload: tuple[str, ...] = ()
    keep_gathered: bool = False
    host_bytes: int | None = None  # that each machine needs
    capacity_bytes: int | None = None
    steps: int | None = None
    samples: float | None = None  # in the whole job, which may be what the budget buys
    tokens: float | None = None
    startup_hours: float | None = None
    is_spot: bool = False
    price_date: str | None = None  # YYYY-MM-DD, or what is known of it in words
    network_gbits: float | None = None  # between its machines, if it has several
    flags: list[str]
    warnings: list[str]

    @property
    def machine(self) -> str:
        return self.gpu if self.gpus == 1 else f"{self.gpus}x {self.gpu}"

    @property
    def method(self) -> str:
        savings = (
            ("keep-gathered", self.keep_gathered),
            (self.recompute or "checkpointing", self.checkpointing or self.recompute),
            (f"{self.loss_kernel or 'chunked'}-loss", self.chunked_loss or self.loss_kernel not in (None, "plain")),
            ("fused", self.fused_kernels),
            ("offload", self.offload),
        )
        return " ".join(filter(None, (self.precision, self.parallel, *(name for name, is_on in savings if is_on))))


class RuledOut(Record):
    """A card that has no row in the plan, and why."""

    gpu: str
    reason: str


class Change(Record):
    """A change to the job that lets it run, and the best plan with it. `edits` say both in a config's keys."""

    flags: list[str]
    plan: SetUp
    edits: list[ConfigEdit] | None = None


class Emitted(Record):
    """What --emit wrote. `command` launches the job from any folder, and `warnings` are to be read before that."""

    folder: str
    files: list[str]
    command: str
    warnings: list[str]
    diff: str = ""  # from the user's config files to those written, in the unified format


class Plan(Result):
    """The answer of `plan`. `plans[0]` is the one to run: the simplest set-up within the error of `best`.

    The rest of `plans` is each other card's best, in order. `front` runs from `fastest` to `cheapest`, whatever the
    budget and the deadline. `optimality_gap` is how much better than `best` some set-up might be, and 0 when there is
    none. `changes` are tried only when nothing fits.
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
    edits: list[ConfigEdit] | None = None  # that make a trainer's config run `plans[0]`
    best: SetUp | None = None  # by the goal, within the limits
    best_measured: SetUp | None = None  # among the GPUs that have measured runs of this kind
    tokens: float | None = None
    is_sized_by_budget: bool = False  # `samples` and `tokens` are then what `plans[0]` buys
    is_on_own_machine: bool = False
    next_command: str | None = None
    serve_command: str | None = None  # for generation: the same requests on a serving engine
    verbose: bool = False  # a terminal shows all of it, and not one screen

    def skipped_hours(self, set_up: SetUp) -> float:
        """Return the start-up in a set-up's hours that someone who has the machine does not wait for."""
        return (set_up.startup_hours or 0) if self.is_on_own_machine else 0
