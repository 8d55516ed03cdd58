"""The result of `split`."""

from collections.abc import Sequence
from typing import Literal

from dryfit._pipeline.balance import BalanceMetric
from dryfit._pipeline.timetable import Slot
from dryfit._results.base import Record, Result


class Stage(Record):
    """One GPU's stage. FLOPs, seconds and output are for one micro-batch, and the peaks count all those in flight.

    `modules` are the largest that lie wholly in it. `params` counts a tied weight in each stage that holds it.
    `output_bytes` is everything that it sends on, and for the last stage the model's output.
    """

    gpu: str | None
    modules: list[str]
    params: int
    forward_flops: int
    backward_flops: int
    seconds: float
    peak_bytes: int
    peak_reserved_bytes: int | None
    fits: bool | None
    output_bytes: int

    def weight(self, by: BalanceMetric) -> float:
        return {"flops": self.forward_flops + self.backward_flops, "time": self.seconds, "memory": self.peak_bytes}[by]


class Split(Result):
    """A model cut into pipeline stages. `cuts` names the module that begins each chunk after the first.

    `imbalance` is the heaviest stage over the mean, in the measure `by`. `optimality_gap` is how much lighter the
    heaviest might be under other cuts: 0 when these are proved best, and None when they were given.
    """

    format: Literal["dryfit-split"] = "dryfit-split"
    by: BalanceMetric
    cuts: list[str]
    split_spec: dict[str, str]  # the values are names of torch.distributed.pipelining.SplitPoint
    imbalance: float
    optimality_gap: float | None
    fits: bool | None
    step_seconds: float
    step_seconds_low: float | None
    step_seconds_high: float | None
    samples_per_second: float
    bubble: float
    stages: list[Stage]
    timetable: list[Slot]


def imbalance_of(weights: Sequence[float]) -> float:
    """Return the largest weight divided by the mean."""
    return max(weights) * len(weights) / sum(weights) if sum(weights) else 1.0
