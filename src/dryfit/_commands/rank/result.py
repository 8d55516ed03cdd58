"""The answer of `rank`."""

from statistics import geometric_mean
from typing import Literal

from pydantic import Field

from dryfit._results.base import Answer, Record

ByModel = dict[str, float | None]
SortKey = Literal["throughput", "per_dollar", "per_watt"]


def overall(values: ByModel) -> float:
    """Return the geometric mean of the models' values, or 0 if any model has none."""
    known = [value for value in values.values() if value]
    return geometric_mean(known) if known and len(known) == len(values) else 0.0


class System(Record):
    """One or more GPUs of one kind, with their price, power and throughput for each model.

    Throughput is in samples a second. A figure is None where it is unknown or the model does not run; see `notes`.

    `per_dollar` is samples for a rented dollar. For a measured table it is throughput for a dollar of purchase price.
    """

    name: str
    gpu: str
    gpus: int
    watts: float | None
    purchase_usd: float | None
    usd_per_hour: float | None = None
    price_source: str | None = None
    price_date: str | None = None
    price_no_later_than: str | None = None  # the day on which an undated price was seen
    throughput: ByModel
    throughput_low: ByModel = Field(default_factory=dict)
    throughput_high: ByModel = Field(default_factory=dict)
    per_dollar: ByModel = Field(default_factory=dict)
    per_watt: ByModel = Field(default_factory=dict)
    scaling_efficiency: ByModel = Field(default_factory=dict)
    relative_speed: ByModel = Field(default_factory=dict)
    pareto: bool = False
    flags: dict[str, list[str]] = Field(default_factory=dict)
    notes: dict[str, str] = Field(default_factory=dict)


class Ranking(Answer):
    """Systems in order, best first. `workload` is the first model's, or None for a measured table."""

    format: Literal["dryfit-rank"] = "dryfit-rank"
    models: list[str]
    by: SortKey
    baseline: str | None
    systems: list[System]
