"""The results for other tools' files. Each `workload` has only the file's name, as `model`."""

from typing import Literal

from dryfit._pipeline.balance import BalanceMetric
from dryfit._results.base import Record, Result


class Part(Record):
    """One part in an info.json. `flops` counts a multiply-add as one, and a size of 0 is a variable length."""

    output_shape: list[int]
    flops: int
    seconds: float
    params: int


class Parts(Result):
    """A summary of an info.json. `imbalance` is the largest part over the mean, with parameters standing for memory."""

    format: Literal["dryfit-parts"] = "dryfit-parts"
    input_shape: list[int]
    flops: int
    seconds: float
    params: int
    imbalance: dict[BalanceMetric, float]
    times_are_noisy: bool
    parts: list[Part]


class LoggedStep(Record):
    """One step of a memory log. `growth_bytes` is its first sample minus that of the step before."""

    samples: int
    first_bytes: int
    peak_bytes: int
    last_bytes: int
    growth_bytes: int | None


class MemoryLog(Result):
    """A summary of a memory log. `steps` is empty if the log does not repeat, and the last may be incomplete.

    `growth_bytes_per_step` leaves out the first step, which makes the gradients and the optimizer's state. It is 0
    unless memory keeps rising, and None with fewer than three steps.
    """

    format: Literal["dryfit-memory-log"] = "dryfit-memory-log"
    samples: int
    samples_per_step: int | None
    peak_allocated_bytes: int
    growth_bytes_per_step: int | None
    steps: list[LoggedStep]
    allocated_bytes: list[int]
