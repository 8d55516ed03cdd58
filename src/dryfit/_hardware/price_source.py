"""Collects the offers from one source of prices, and works out which GPU each listing means."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from dryfit._hardware.gpus import Gpu, spelling
from dryfit._hardware.prices import Offer, provider_offer
from dryfit._hardware.providers import gpu_of_instance

_MAX_GPU_HOUR_USD = 200


class Listing(NamedTuple):
    """An instance as a catalog lists it. `gpu_gib` is 0 where it is not given, and `details` may name the socket."""

    provider: str
    instance: str
    gpu_name: str
    gpu_gib: float
    gpus: float
    usd_per_hour: float | None
    details: str = ""


class PriceSource:
    """The on-demand or the spot offers from one source, with warnings about the listings that were left out."""

    def __init__(self, name: str, gpus: Mapping[str, Gpu], is_spot: bool) -> None:
        self.name = name
        self.gpus = gpus
        self.is_spot = is_spot
        self.offers: list[Offer] = []
        self.warnings: list[str] = []
        self._notes: dict[str, set[str]] = {}

    def add(self, provider: str, instance: str, gpu: Gpu, count: int, usd: float | None, **stated: Any) -> None:
        """Add an offer. `stated` holds the further fields of an `Offer` that the source gives."""
        if not usd:
            if not self.is_spot:  # many instances have no spot market
                self.note("have no price, and are left out", instance or gpu.id)
            return
        if usd / count > _MAX_GPU_HOUR_USD:
            self.note(f"cost over ${_MAX_GPU_HOUR_USD} a GPU-hour, and may be prices to buy", instance or gpu.id)
        stated |= {"usd_per_hour": usd, "source": self.name, "is_spot": self.is_spot}
        self.offers.append(provider_offer(provider, instance, gpu.id, count, **stated))

    def add_listing(self, listing: Listing, **stated: Any) -> None:
        """Add a catalog's listing, if it has whole GPUs of one known kind."""
        if not listing.gpu_name or listing.gpus < 1 or listing.gpus % 1:
            return
        if gpu := self._gpu_of(listing):
            self.add(listing.provider, listing.instance, gpu, int(listing.gpus), listing.usd_per_hour, **stated)
        else:
            self.note("match no one known GPU, and are left out (--hardware adds GPUs)", listing.gpu_name)

    def note(self, fault: str, name: str) -> None:
        """Record a fault, so that one warning names everything that has it."""
        self._notes.setdefault(fault, set()).add(name)

    def all_warnings(self) -> list[str]:
        notes = (f"In {self.name}, these {fault}: {abbreviated(sorted(names))}" for fault, names in self._notes.items())
        return [*self.warnings, *notes]

    def _gpu_of(self, listing: Listing) -> Gpu | None:
        """Return the GPU that the provider's rules give, or else the one with this chip, memory and socket."""
        if gpu_id := gpu_of_instance(listing.provider, listing.instance):
            return self.gpus[gpu_id]
        chip, *variant = spelling(listing.gpu_name)
        gib = next((float(word[:-2]) for word in variant if word.endswith("gb")), listing.gpu_gib)
        matches = [gpu for gpu in self.gpus.values() if is_chip(gpu, chip, gib)]
        sockets = set(re.findall("sxm|pcie", f"{listing.gpu_name} {listing.details} {listing.instance}".lower()))
        if len(matches) > 1 and not sockets:
            sockets = {"sxm" if listing.gpus >= 8 else "pcie"}
            self.note("name no socket, so eight GPUs are taken as SXM and fewer as PCIe", listing.instance)
        if len(matches) > 1:
            matches = [gpu for gpu in matches if any(socket in gpu.id for socket in sockets)] or matches
        if len({(gpu.memory_gib, "pcie" in gpu.id) for gpu in matches}) != 1:
            return None
        return min(matches, key=lambda gpu: "maxq" in gpu.id)


@dataclass
class PriceList:
    offers: list[Offer] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, sources: Iterable[PriceSource]) -> Self:
        """Return the sources' offers, with only the lowest price of an instance that is listed several times."""
        prices = cls()
        for source in sources:
            prices.offers += source.offers
            prices.warnings += source.all_warnings()
        cheapest_last = sorted(prices.offers, key=lambda offer: -offer.usd_per_hour)
        kinds = {(o.provider, o.instance, o.gpu, o.gpus, o.joins, o.network_gbits): o for o in cheapest_last}
        prices.offers = list(kinds.values())
        return prices


def abbreviated(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def has_memory(gpu: Gpu, gib: float) -> bool:
    return abs(gpu.memory_gib - gib) <= 0.12 * gib  # listings mix up GB and GiB, and leave out what ECC takes


def is_chip(gpu: Gpu, chip: str, gib: float) -> bool:
    chips = {spelling(name)[0] for name in (gpu.id, *gpu.aliases)}
    if gib and not has_memory(gpu, gib):
        return False
    return chip in chips or bool(gib and f"quadro{chip}" in chips)  # "RTX6000" has meant three GPUs
