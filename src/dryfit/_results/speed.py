"""The result of `speed`."""

from typing import Literal

from pydantic import Field

from dryfit._results.base import Result

Bound = Literal["compute", "memory", "host", "communication", "offload"]


class Speed(Result):
    """The predicted time of one step.

    Each of the three `seconds_by_` tables adds up to `step_seconds`. The range is meant to hold 80% of real runs.
    """

    format: Literal["dryfit-speed"] = "dryfit-speed"
    step_seconds: float
    step_seconds_low: float
    step_seconds_high: float
    samples_per_second: float
    tokens_per_second: float | None
    first_token_seconds: float | None
    next_token_seconds: float | None
    bound: Bound
    mfu: float
    joules_per_sample: float
    fits: bool | None = None
    host_bytes: int = 0  # that one machine needs, where something is offloaded
    bubble: float | None = None  # of a pipeline: the share of its GPUs' time that they wait for each other
    measured_on: list[str] = Field(default_factory=list)  # the GPUs with measured runs of this kind behind the model
    seconds_by_phase: dict[str, float]
    seconds_by_kind: dict[str, float]
    seconds_by_bound: dict[Bound, float]
    serve_command: str | None = None  # for generation: the same requests on a serving engine
