"""An offer to rent a machine, the age of its price, and the built-in offers."""

import datetime
import tomllib
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from typing import Any

from pydantic import BaseModel, ConfigDict

from dryfit._hardware.providers import terms_of

OLD_AFTER_DAYS = 90
BOUND_NOTE = 'A price "by" a day is undated, and from no later than that.'
_FRESH_PRICES = "--live-prices fetches current ones, and --prices reads yours with a date column"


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
    no_later_than: str | None = None  # the day on which an undated price was seen
    is_spot: bool = False
    joins: bool = False  # whether several of these machines can be launched as one cluster
    network_gbits: float | None = None  # from one machine to the others of its cluster
    host_gib: float | None = None
    disk_gb: float | None = None  # the most that can be had

    # What a SkyPilot task says to get this offer.
    skypilot_cloud: str | None = None  # its `infra`; None if SkyPilot cannot rent the offer
    skypilot_instance_type: str | None = None  # where there is none, `accelerators` asks for the machine
    skypilot_accelerator: str | None = None  # the GPU's name in `accelerators`, without the count
    skypilot_allows_multi_node: bool = False  # in that cloud; a user's file can say `joins` where this is false
    needs_best_network_tier: bool = False  # a cluster needs `network_tier: best` to get `network_gbits`, and may ask

    @property
    def dated(self) -> str:
        """The price's date for a table, or what is known of it."""
        return dated(self.date, self.no_later_than)


def dated(date: str | None, no_later_than: str | None) -> str:
    return date or (f"by {no_later_than}" if no_later_than else "undated")


def provider_offer(provider: str, instance: str, gpu: str, gpus: int, **stated: Any) -> Offer:
    """Return an offer on its provider's terms. A field that the source states wins, unless it is None."""
    fields = terms_of(provider, instance, gpu, gpus) | {name: v for name, v in stated.items() if v is not None}
    return Offer(provider=provider, instance=instance, gpu=gpu, gpus=gpus, **fields)


def today() -> datetime.date:
    return datetime.date.today()


def age_warning(offer: Offer) -> str | None:
    """Return a warning if the offer's price is old or undated."""
    if not _is_doubtful(offer):
        return None
    if offer.date:
        age = f"is from {offer.date}, over {OLD_AFTER_DAYS} days ago"
    else:
        age = f"is undated (it is from no later than {offer.no_later_than})" if offer.no_later_than else "is undated"
    return f"The price of {offer.gpu} at {offer.provider} {age}, and may have changed. {_FRESH_PRICES}"


def age_warnings(offers: Iterable[Offer]) -> list[str]:
    """Return one warning that covers all of the old or undated prices, if there are any."""
    providers = ", ".join(sorted({offer.provider for offer in offers if _is_doubtful(offer)}))
    if not providers:
        return []
    return [f"Some prices at {providers} are undated or over {OLD_AFTER_DAYS} days old. {_FRESH_PRICES}"]


def _is_doubtful(offer: Offer) -> bool:
    return offer.date is None or (today() - datetime.date.fromisoformat(offer.date)).days > OLD_AFTER_DAYS


@cache
def builtin_offers() -> tuple[Offer, ...]:
    table = tomllib.loads((files(__package__) / "data/prices.toml").read_text(encoding="utf-8"))
    return tuple(
        provider_offer(**{name: value for name, value in price_list.items() if name != "offers"}, **offer)
        for price_list in table["lists"]
        for offer in price_list["offers"]
    )
