"""The answers of `models` and `hardware`."""

from typing import Literal

from dryfit._record.results import RESULT_FORMAT_VERSION, Record


class BuiltinModel(Record):
    name: str
    description: str
    source: str


class Models(Record):
    format: Literal["dryfit-models"] = "dryfit-models"
    format_version: int = RESULT_FORMAT_VERSION
    models: list[BuiltinModel]


class Price(Record):
    """For the whole instance."""

    provider: str
    instance: str
    gpus: int
    usd_per_hour: float
    source: str


class Card(Record):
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
    def usd_per_gpu_hour(self) -> float | None:
        return min((price.usd_per_hour / price.gpus for price in self.prices), default=None)


class Hardware(Record):
    format: Literal["dryfit-hardware"] = "dryfit-hardware"
    format_version: int = RESULT_FORMAT_VERSION
    warnings: list[str]
    gpus: list[Card]
