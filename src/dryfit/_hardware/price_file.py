"""Reads prices from a user's file, from SkyPilot's catalogs, or live from gpuhunt."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dryfit._base.errors import DryfitError
from dryfit._base.text_file import FilePath, read_text
from dryfit._hardware.gpus import Gpu, find_gpu, spelling
from dryfit._hardware.live_prices import live_listings
from dryfit._hardware.prices import Offer, builtin_offers
from dryfit._tables.rows import COUNT_KEYS, Row, column_keys, has_figures, without_unit
from dryfit._tables.tables import possible_headers, rows_under

_PRICE_KEYS = column_keys(
    *(f"{figure}{rate}" for figure in ("usd", "$", "price", "cost") for rate in ("/h", "/hr", "/hour", " per hour")),
    *("price", "cost", "hourly", "hourly price", "hourly rate"),
)
_MEMORY_KEYS = column_keys("memory", "memory_gb", "memory_gib", "vram", "vram_gb", "gpu_memory")
_MAX_GPU_HOUR_USD = 200
PriceFiles = FilePath | Sequence[FilePath] | None


@dataclass
class PriceList:
    offers: list[Offer] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def known_prices(files: PriceFiles, live: bool, gpus: Mapping[str, Gpu]) -> PriceList:
    """Return all offers. The user's prices for a GPU replace the built-in ones, and the cheapest region wins."""
    found = PriceList()
    for path in [files] if isinstance(files, str | os.PathLike) else files or ():
        _catalog_in(path, read_text(path), gpus).add_to(found)
    if live:
        _live_catalog(gpus).add_to(found)
    priced = {offer.gpu for offer in found.offers}
    return PriceList([*found.offers, *(o for o in builtin_offers() if o.gpu not in priced)], found.warnings)


def prices_in(path: FilePath, text: str, gpus: Mapping[str, Gpu]) -> PriceList:
    """Return the offers in one file, without the built-in ones."""
    found = PriceList()
    _catalog_in(path, text, gpus).add_to(found)
    return found


def looks_like_prices(text: str) -> bool:
    """Return whether the text is a price table. A plan saved as CSV has similar columns, and is excluded."""
    return any(
        "acceleratorname" in keys or ("gpu" in keys and keys & _PRICE_KEYS and "samplespersecond" not in keys)
        for keys in possible_headers(text)
    )


def _catalog_in(path: FilePath, text: str, gpus: Mapping[str, Gpu]) -> "_Catalog":
    catalog = _Catalog(gpus, Path(path).name)
    rows = rows_under(path, text, ("gpu", "AcceleratorName"))
    is_skypilots = rows[0].has("AcceleratorName")
    for row in rows:
        (_read_skypilot if is_skypilots else _read_plain)(row, catalog)
    known = _PRICE_KEYS | COUNT_KEYS | _MEMORY_KEYS | column_keys("gpu", "provider", "instance")
    if not is_skypilots and (
        unread := [c for c in rows[0].cells if without_unit(c) not in known and has_figures(rows, c)]
    ):
        catalog.warnings.append(f"In {catalog.source}, these columns are not read: {_abbreviated(unread)}")
    return catalog


class _Catalog:
    """The offers from one source, with warnings about the listings that were left out."""

    def __init__(self, gpus: Mapping[str, Gpu], source: str) -> None:
        self.gpus = gpus
        self.source = source
        self.warnings: list[str] = []
        self._offers: list[Offer] = []
        self._notes: dict[str, set[str]] = {}

    def add(self, provider: str, instance: str, gpu: Gpu, count: int, usd_per_hour: float | None) -> None:
        if not usd_per_hour:
            self._note("have no price, and are left out", instance or gpu.id)
            return
        if usd_per_hour / count > _MAX_GPU_HOUR_USD:
            self._note(f"cost over ${_MAX_GPU_HOUR_USD} a GPU-hour, and may be prices to buy", instance or gpu.id)
        fields = {"provider": provider, "instance": instance, "gpus": count, "usd_per_hour": usd_per_hour}
        self._offers.append(Offer(gpu=gpu.id, source=self.source, **fields))  # type: ignore[arg-type]

    def add_listing(
        self, provider: str, instance: str, name: str, hints: str, gib: float, count: float, usd: float | None
    ) -> None:
        """Add a provider's listing, and infer the exact GPU from its chip, memory and socket."""
        if not name or count < 1 or count % 1:  # no GPU, or a share of one
            return
        chip, *variant = spelling(name)
        gib = next((float(word[:-2]) for word in variant if word.endswith("gb")), gib)
        matches = [gpu for gpu in self.gpus.values() if _is_chip(gpu, chip, gib)]
        sockets = set(re.findall("sxm|pcie", f"{name} {hints} {instance}".lower()))
        if len(matches) > 1 and not sockets:
            sockets = {"sxm" if count >= 8 else "pcie"}
            self._note("name no socket, so eight GPUs are taken as SXM and fewer as PCIe", instance)
        if len(matches) > 1:
            matches = [gpu for gpu in matches if any(socket in gpu.id for socket in sockets)] or matches
        if len({(gpu.memory_gib, "pcie" in gpu.id) for gpu in matches}) == 1:
            self.add(provider, instance, min(matches, key=lambda gpu: "maxq" in gpu.id), int(count), usd)
        else:
            self._note("match no one known GPU, and are left out (--hardware adds GPUs)", name)

    def _note(self, fault: str, name: str) -> None:
        self._notes.setdefault(fault, set()).add(name)

    def add_to(self, prices: PriceList) -> None:
        cheapest_last = sorted(prices.offers + self._offers, key=lambda offer: -offer.usd_per_hour)
        prices.offers = list({(o.provider, o.instance, o.gpu, o.gpus): o for o in cheapest_last}.values())
        prices.warnings += self.warnings
        for fault, names in self._notes.items():
            prices.warnings.append(f"In {self.source}, these {fault}: {_abbreviated(sorted(names))}")


def _abbreviated(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _has_memory(gpu: Gpu, gib: float) -> bool:
    return abs(gpu.memory_gib - gib) <= 0.12 * gib  # listings mix up GB and GiB, and leave out what ECC takes


def _is_chip(gpu: Gpu, chip: str, gib: float) -> bool:
    chips = {spelling(name)[0] for name in (gpu.id, *gpu.aliases)}
    if gib and not _has_memory(gpu, gib):
        return False
    return chip in chips or bool(gib and f"quadro{chip}" in chips)  # "RTX6000" has meant three GPUs


def _read_plain(row: Row, catalog: _Catalog) -> None:
    price_columns = row.named(_PRICE_KEYS)
    if not price_columns:
        raise row.fault("there is no column usd_per_hour")
    if re.search(r"[(\[](?!(us)?(\$|usd)? ?((/|per) ?(h|hr|hour))?[)\]])", price_columns[0].lower()):
        raise row.fault(f"{price_columns[0]} is not in US dollars an hour")
    if len(price_columns) > 1:
        raise row.fault(f"both {price_columns[0]} and {price_columns[1]} give a price")
    if row.text("currency").upper() not in ("", "USD", "$", "US$"):
        raise row.fault(f"the price is in {row.text('currency')}, and not in US dollars")
    gpu, count = _gpu_of_row(row, catalog), row.number(*row.named(COUNT_KEYS))
    if count is not None and (count < 1 or count % 1):
        raise row.fault(f"the number of GPUs is {count:g}")
    provider = row.text("provider") or Path(catalog.source).stem
    catalog.add(provider, row.text("instance"), gpu, int(count or 1), row.number(*price_columns))


def _gpu_of_row(row: Row, catalog: _Catalog) -> Gpu:
    """Return the row's GPU. A memory column distinguishes GPUs that share a name."""
    try:
        gpu = find_gpu(row.text("gpu"), catalog.gpus)
    except DryfitError as error:
        raise DryfitError(f"{row.place}: {error} --hardware adds GPUs.") from error
    stated = re.match(r"\d{1,4}", row.text(*row.named(_MEMORY_KEYS)))
    if stated is None or _has_memory(gpu, int(stated[0])):
        return gpu
    chip, *socket = (word for word in spelling(gpu.id) if not word.endswith("gb"))
    matches = [candidate for candidate in catalog.gpus.values() if _is_chip(candidate, chip, int(stated[0]))]
    if not (matches := [candidate for candidate in matches if all(word in candidate.id for word in socket)]):
        raise row.fault(f"{gpu.id} has {gpu.memory_gib:g} GiB, and not {stated[0]}")
    return matches[0]


def _read_skypilot(row: Row, catalog: _Catalog) -> None:
    if not row.has("Price") or not row.has("AcceleratorCount"):
        raise row.fault("a SkyPilot catalog needs the columns Price and AcceleratorCount")
    details = row.text("GpuInfo")
    size = re.search(r"SizeInMiB\W+(\d+(\.\d+)?)", details)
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


def _live_catalog(gpus: Mapping[str, Gpu]) -> _Catalog:
    catalog = _Catalog(gpus, "gpuhunt, live")
    listings, catalog.warnings = live_listings()
    for provider, instance, name, gib, count, usd in listings:
        catalog.add_listing(provider, instance, name, "", gib, count, usd)
    return catalog
