"""The built-in rental prices."""

import tomllib
from functools import cache
from importlib.resources import files

from pydantic import BaseModel, ConfigDict


class Offer(BaseModel):
    """One instance type and its hourly price, which covers all of its GPUs."""

    model_config = ConfigDict(frozen=True)

    provider: str
    instance: str
    gpu: str
    gpus: int
    usd_per_hour: float
    source: str
    date: str | None = None  # of the price, as YYYY-MM-DD
    is_spot: bool = False
    joins: bool = False  # whether several of these machines can be launched as one cluster
    network_gbits: float | None = None  # from one machine to the others of its cluster
    host_gib: float | None = None
    disk_gb: float | None = None  # the most that can be had


@cache
def builtin_offers() -> tuple[Offer, ...]:
    table = tomllib.loads((files(__package__) / "data/prices.toml").read_text(encoding="utf-8"))
    return tuple(
        Offer(provider=provider, gpu=gpu, source=table["sources"][provider], **instance)
        for provider, by_gpu in table["providers"].items()
        for gpu, instances in by_gpu.items()
        for instance in instances
    )
