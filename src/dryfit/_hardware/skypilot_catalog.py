"""Reads the offers in one of SkyPilot's catalogs."""

import datetime
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from dryfit._base.errors import DryfitError
from dryfit._base.text_file import FilePath
from dryfit._hardware.gcp_hosts import can_host
from dryfit._hardware.gpus import Gpu
from dryfit._hardware.price_source import Listing, PriceSource
from dryfit._hardware.providers import cloud_named
from dryfit._tables.rows import Row


def skypilot_source(path: FilePath, rows: list[Row], gpus: Mapping[str, Gpu], spot: bool) -> PriceSource:
    if not rows[0].has("Price") or not rows[0].has("AcceleratorCount"):
        raise rows[0].fault("a SkyPilot catalog needs the columns Price and AcceleratorCount")
    file = Path(path).absolute()
    is_in_cloud_folder = file.stem.lower() == "vms"  # as SkyPilot keeps it: <cloud>/vms.csv
    provider = file.parent.name if is_in_cloud_folder else file.stem
    source = PriceSource(f"{provider}/{file.name}" if is_in_cloud_folder else file.name, gpus, spot)
    if is_in_cloud_folder and cloud_named(provider) is None:
        source.warnings.append(f"{source.name} is of no known provider. Name it after its cloud, as in aws.csv")
    saved_on = datetime.date.fromtimestamp(file.stat().st_mtime).isoformat()
    price_column = "SpotPrice" if spot else "Price"
    hosts = _Hosts(rows, price_column)
    for row in rows:
        listing, machine = _listing_of(row, provider, price_column), row
        if listing.gpu_name and not listing.instance and (hosts or cloud_named(provider) == "gcp"):
            if (host := hosts.cheapest_for(row, listing)) is None:
                source.note("have no priced machine to go in, and are left out", listing.gpu_name)
                continue
            host_usd, machine = host
            usd = listing.usd_per_hour and round(listing.usd_per_hour + host_usd, 6)
            listing = listing._replace(instance=machine.text("InstanceType"), usd_per_hour=usd)
        source.add_listing(
            listing,
            no_later_than=saved_on,
            host_gib=_figure(machine, "MemoryGiB"),
            skypilot_accelerator=listing.gpu_name,
        )
    return source


def _listing_of(row: Row, provider: str, price_column: str) -> Listing:
    details = row.text("GpuInfo")
    size = re.search(r"SizeInMiB\W+(\d+(\.\d+)?)", details)
    mib = float(size[1]) if size else 0.0
    return Listing(
        provider=provider,
        instance=row.text("InstanceType"),
        gpu_name=row.text("AcceleratorName"),
        gpu_gib=mib if mib < 1024 else mib / 1024,  # some providers fill in GiB
        gpus=row.number("AcceleratorCount") or 0,
        usd_per_hour=row.number(price_column),
        details=details,
    )


class _Hosts(dict[tuple[str, str], list[tuple[float, Row]]]):
    """The priced machines without GPUs, by zone, in a catalog that has GCP's machine types."""

    def __init__(self, rows: list[Row], price_column: str) -> None:
        by_zone = defaultdict(list)
        for row in rows:
            is_host = re.match(r"(n1|a2|a3|a4|g2|g4)-", row.text("InstanceType")) and not row.text("AcceleratorName")
            if is_host and (usd := row.number(price_column)) is not None:
                by_zone[_zone(row)].append((usd, row))
        super().__init__(by_zone)

    def cheapest_for(self, gpu_row: Row, listing: Listing) -> tuple[float, Row] | None:
        suitable = (
            (usd, row)
            for usd, row in self.get(_zone(gpu_row), ())
            if can_host(
                row.text("InstanceType"),
                _figure(row, "vCPUs") or 0,
                _figure(row, "MemoryGiB") or 0,
                listing.gpu_name,
                int(listing.gpus),
            )
        )
        return min(suitable, key=lambda host: host[0], default=None)


def _zone(row: Row) -> tuple[str, str]:
    return row.text("Region"), row.text("AvailabilityZone")


def _figure(row: Row, column: str) -> float | None:
    """Return a figure that an offer can do without, or None if the cell holds none."""
    try:
        return row.number(column) or None
    except DryfitError:
        return None
