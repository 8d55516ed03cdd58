"""Gathers prices from a user's files, from SkyPilot's catalogs, live from gpuhunt, and from the built-in list."""

import os
from collections.abc import Mapping, Sequence

from dryfit._base.errors import DryfitError
from dryfit._base.text_file import FilePath, read_text
from dryfit._hardware.gpus import Gpu
from dryfit._hardware.live_prices import live_source
from dryfit._hardware.plain_prices import PRICE_KEYS, SPOT_PRICE_KEYS, plain_source
from dryfit._hardware.price_source import PriceList, PriceSource
from dryfit._hardware.prices import builtin_offers
from dryfit._hardware.skypilot_catalog import skypilot_source
from dryfit._tables.tables import possible_headers, rows_under

__all__ = ["PriceFiles", "PriceList", "known_prices", "looks_like_prices", "prices_in"]

PriceFiles = FilePath | Sequence[FilePath] | None


def known_prices(files: PriceFiles, live: bool, gpus: Mapping[str, Gpu], spot: bool = False) -> PriceList:
    """Return the on-demand offers, or else the spot offers, each at its cheapest region's price.

    The user's prices for a GPU replace the built-in ones. No spot price is built in.
    """
    paths = [files] if isinstance(files, str | os.PathLike) else files or ()
    sources = [_source_in(path, read_text(path), gpus, spot) for path in paths]
    if live:
        sources.append(live_source(gpus, spot))
    found = PriceList.of(sources)
    if not spot:
        priced = {offer.gpu for offer in found.offers}
        found.offers += (offer for offer in builtin_offers() if offer.gpu not in priced)
    elif not found.offers:
        names = ", ".join(source.name for source in sources)
        raise DryfitError(
            f"--spot needs spot prices, and there are none {f'in {names}' if names else 'built in'}. "
            "Add --live-prices, or --prices with a SkyPilot catalog or a file that has a column spot_price."
        )
    return found


def prices_in(path: FilePath, text: str, gpus: Mapping[str, Gpu]) -> PriceList:
    """Return the offers in one file, without the built-in ones. They are spot offers only if it has no others."""
    on_demand = PriceList.of([_source_in(path, text, gpus, spot=False)])
    if on_demand.offers:
        return on_demand
    spot = PriceList.of([_source_in(path, text, gpus, spot=True)])
    return spot if spot.offers else on_demand


def looks_like_prices(text: str) -> bool:
    """Return whether the text is a price table. A plan saved as CSV has similar columns, and is excluded."""
    return any(
        "acceleratorname" in keys
        or ("gpu" in keys and keys & (PRICE_KEYS | SPOT_PRICE_KEYS) and "samplespersecond" not in keys)
        for keys in possible_headers(text)
    )


def _source_in(path: FilePath, text: str, gpus: Mapping[str, Gpu], spot: bool) -> PriceSource:
    rows = rows_under(path, text, ("gpu", "AcceleratorName"))
    read = skypilot_source if rows[0].has("AcceleratorName") else plain_source
    return read(path, rows, gpus, spot)
