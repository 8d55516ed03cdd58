"""The result of `bench`."""

from typing import Literal

from pydantic import PositiveFloat

from dryfit._results.base import Record, Result
from dryfit._results.machine import Machine

BenchPhase = Literal["forward", "forward+backward", "step"]


class LayerTime(Record):
    """A module's median seconds in one pass, over all its calls and including its children."""

    name: str
    kind: str
    forward_seconds: float
    backward_seconds: float | None


class Run(Record):
    """The timings of one phase of one case. `seconds` are the raw timings, each of `samples` samples.

    The rates come from the median, and their low and high from the quartiles. They are None if there are no timings.
    `setup_seconds` is the sum of `build_seconds` and `first_pass_seconds`, and the first pass includes compiling.
    """

    variant: str
    null_fraction: float | None
    batch: int
    precision: str
    phase: BenchPhase
    status: Literal["done", "out of memory", "interrupted"]
    samples: int
    setup_seconds: float
    build_seconds: float
    first_pass_seconds: float
    median_seconds: float | None = None
    samples_per_second: float | None = None
    samples_per_second_low: float | None = None
    samples_per_second_high: float | None = None
    microseconds_per_sample: float | None = None
    microseconds_per_sample_low: float | None = None
    microseconds_per_sample_high: float | None = None
    is_stable: bool = False
    seconds: list[PositiveFloat]
    layers: list[LayerTime] = []  # noqa: RUF012  (pydantic copies it)

    @property
    def label(self) -> str:
        nulls = f", {self.null_fraction:.0%} null" if self.null_fraction else ""
        return f"{self.variant}{nulls}, batch {self.batch}, {self.precision}"


class Bench(Result):
    format: Literal["dryfit-bench"] = "dryfit-bench"
    machine: Machine
    interrupted: bool
    runs: list[Run]
