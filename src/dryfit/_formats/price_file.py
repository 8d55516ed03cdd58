"""Prices from a user's file, from SkyPilot's catalogs, or live from gpuhunt."""

import os
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dryfit._formats.tables import Row, read_table
from dryfit._hardware.gpus import Gpu, find_gpu, spelling
from dryfit._hardware.prices import Offer, builtin_offers
from dryfit._record.errors import DryfitError, summarize

LIVE_TIMEOUT_SECONDS = 30
PriceFiles = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None


@dataclass
class PriceList:
    offers: list[Offer] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def known_prices(files: PriceFiles, live: bool, gpus: Mapping[str, Gpu]) -> PriceList:
    """A card that the user's sources price takes only those prices. An instance in several regions takes its lowest."""
    found = PriceList()
    for path in [files] if isinstance(files, str | os.PathLike) else files or ():
        catalog = _Catalog(gpus, Path(path).name)
        for row in read_table(path, ("gpu", "AcceleratorName")):
            (_read_skypilot if "acceleratorname" in map(str.lower, row.cells) else _read_plain)(row, catalog)
        catalog.add_to(found)
    if live:
        _fetch_live(gpus).add_to(found)
    cheapest_last = sorted(found.offers, key=lambda offer: -offer.usd_per_hour)
    own = {(offer.provider, offer.instance, offer.gpu, offer.gpus): offer for offer in cheapest_last}
    priced = {offer.gpu for offer in own.values()}
    return PriceList([*own.values(), *(o for o in builtin_offers() if o.gpu not in priced)], found.warnings)


class _Catalog:
    def __init__(self, gpus: Mapping[str, Gpu], source: str) -> None:
        self.gpus = gpus
        self.source = source
        self._offers: list[Offer] = []
        self._notes: dict[str, set[str]] = {}

    def add(self, provider: str, instance: str, gpu: Gpu, count: int, usd_per_hour: float | None) -> None:
        if not usd_per_hour:
            self._note("have no price, and are left out", instance or gpu.id)
            return
        fields = {"provider": provider, "instance": instance, "gpus": count, "usd_per_hour": usd_per_hour}
        self._offers.append(Offer(gpu=gpu.id, source=self.source, **fields))  # type: ignore[arg-type]

    def add_listing(
        self, provider: str, instance: str, name: str, hints: str, gib: float, count: float, usd: float | None
    ) -> None:
        """Catalogs name only the chip. The rest of the listing tells its memory and its socket."""
        if not name or count < 1 or count % 1:  # no GPU, or a share of one
            return
        chip, *variant = spelling(name)
        gib = next((float(word[:-2]) for word in variant if word.endswith("gb")), gib)
        cards = [gpu for gpu in self.gpus.values() if _is_chip(gpu, chip, gib)]
        sockets = set(re.findall("sxm|pcie", f"{name} {hints} {instance}".lower()))
        if len(cards) > 1 and not sockets:
            sockets = {"sxm" if count >= 8 else "pcie"}
            self._note("name no socket, so eight cards are taken as SXM and fewer as PCIe", instance)
        if len(cards) > 1:
            cards = [gpu for gpu in cards if any(socket in gpu.id for socket in sockets)] or cards
        if len({(gpu.memory_gib, "pcie" in gpu.id) for gpu in cards}) == 1:
            self.add(provider, instance, min(cards, key=lambda gpu: "maxq" in gpu.id), int(count), usd)
        else:
            self._note("match no one known card, and are left out (--hardware adds cards)", name)

    def _note(self, fault: str, name: str) -> None:
        self._notes.setdefault(fault, set()).add(name)

    def add_to(self, prices: PriceList) -> None:
        prices.offers += self._offers
        for fault, names in self._notes.items():
            prices.warnings.append(f"In {self.source}, these {fault}: {_some(sorted(names))}")


def _some(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _is_chip(gpu: Gpu, chip: str, gib: float) -> bool:
    chips = {spelling(name)[0] for name in (gpu.id, *gpu.aliases)}
    if gib and abs(gpu.memory_gib - gib) > 0.12 * gib:
        return False
    return chip in chips or bool(gib and f"quadro{chip}" in chips)  # "RTX6000" has meant three cards


def _read_plain(row: Row, catalog: _Catalog) -> None:
    price_columns = ("usd_per_hour", "price")
    if not any(re.sub(r"\W+", "_", name.lower()) in price_columns for name in row.cells):
        raise row.fault("there is no column usd_per_hour")
    try:
        gpu = find_gpu(row.text("gpu"), catalog.gpus)
    except DryfitError as error:
        raise DryfitError(f"{row.place}: {error} --hardware adds cards.") from error
    count = row.number("gpus", "num_gpus")
    if count is not None and (count < 1 or count % 1):
        raise row.fault(f"the number of GPUs is {count:g}")
    provider = row.text("provider") or Path(catalog.source).stem
    catalog.add(provider, row.text("instance"), gpu, int(count or 1), row.number(*price_columns))


def _read_skypilot(row: Row, catalog: _Catalog) -> None:
    details = row.text("GpuInfo")
    size = re.search(r"SizeInMiB\W+([\d.]+)", details)
    mib = float(size[1]) if size else 0.0
    catalog.add_listing(
        provider=Path(catalog.source).stem,
        instance=row.text("InstanceType"),
        name=row.text("AcceleratorName"),
        hints=details,
        gib=mib if mib < 1024 else mib / 1024,  # some providers fill in GiB
        count=row.number("AcceleratorCount") or 0,
        usd=row.number("Price"),
    )


def _fetch_live(gpus: Mapping[str, Gpu]) -> _Catalog:
    try:
        import gpuhunt
    except ImportError as error:
        raise DryfitError("Live prices need gpuhunt. Install it with: pip install 'dryfit[prices]'") from error
    outcome: list[Iterable[Any] | Exception] = []

    def query() -> None:
        try:
            outcome.append(gpuhunt.query(min_gpu_count=1, spot=False))
        except Exception as error:
            outcome.append(error)

    worker = threading.Thread(target=query, daemon=True)  # gpuhunt has no time-out of its own
    worker.start()
    worker.join(LIVE_TIMEOUT_SECONDS)
    listings = outcome[0] if outcome else TimeoutError(f"no answer in {LIVE_TIMEOUT_SECONDS} s")
    if isinstance(listings, Exception) or not listings:
        reason = summarize(listings) if listings else "it listed nothing"  # type: ignore[arg-type]
        raise DryfitError(f"gpuhunt gave no prices ({reason}). Check the connection, or drop --live-prices.")
    catalog = _Catalog(gpus, "gpuhunt, live")
    for item in listings:
        name, gib = item.gpu_name or "", item.gpu_memory or 0
        catalog.add_listing(item.provider, item.instance_name, name, "", gib, item.gpu_count, item.price)
    return catalog
