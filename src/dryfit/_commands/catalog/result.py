"""The results of `models` and `hardware`."""

from typing import Literal

from dryfit._results.base import Answer, Record


class BuiltinModel(Record):
    name: str
    description: str
    source: str


class Models(Answer):
    format: Literal["dryfit-models"] = "dryfit-models"
    models: list[BuiltinModel]


class Price(Record):
    """The hourly price of a whole instance."""

    provider: str
    instance: str
    gpus: int
    usd_per_hour: float
    source: str
    date: str | None = None
    no_later_than: str | None = None  # the day on which an undated price was seen
    is_spot: bool = False
    joins: bool = False
    network_gbits: float | None = None
    host_gib: float | None = None
    disk_gb: float | None = None


class Card(Record):
    """One GPU in the listing, with its prices."""

    id: str
    name: str
    memory_bytes: int
    bandwidth_gbs: float
    fp32_tflops: float
    fp16_tflops: float | None
    has_bf16: bool
    watts: float
    is_verified: bool
    prices: list[Price]

    @property
    def cheapest(self) -> Price | None:
        return min(self.prices, key=lambda price: price.usd_per_hour / price.gpus, default=None)

    @property
    def usd_per_gpu_hour(self) -> float | None:
        return price.usd_per_hour / price.gpus if (price := self.cheapest) else None


class Hardware(Answer):
    format: Literal["dryfit-hardware"] = "dryfit-hardware"
    gpus: list[Card]
