"""Fetches current prices with gpuhunt.

It runs in a child process, because its downloads have no time-out and Python would wait for their threads on exit.
"""

import json
import re
import subprocess
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from dryfit._base.errors import DryfitError, install_line
from dryfit._hardware.gcp_hosts import can_host
from dryfit._hardware.gpus import Gpu
from dryfit._hardware.price_source import Listing, PriceSource
from dryfit._hardware.prices import today
from dryfit._hardware.providers import cloud_named

TIMEOUT_SECONDS = 30
_FIELDS = [
    "provider",
    "instance_name",
    "location",
    "price",
    "cpu",
    "memory",
    "gpu_count",
    "gpu_name",
    "gpu_memory",
    "disk_size",
    "flags",
]
_OTHER_PRODUCTS = {"runpod-cluster", "gcp-dws-calendar-mode", "gcp-g4-preview"}  # flags of what SkyPilot cannot rent

Item = dict[str, Any]  # `_FIELDS` of a gpuhunt CatalogItem, and the `version` of its catalog


def live_source(gpus: Mapping[str, Gpu], spot: bool) -> PriceSource:
    source = PriceSource("gpuhunt, live", gpus, spot)
    items, source.warnings = _query(spot)
    for item in filter(_can_be_rented, items):
        provider = cloud_named(item["provider"]) or item["provider"]
        instance = item["instance_name"].replace(" ", "_") if provider == "nebius" else item["instance_name"]
        gpu_name, gpu_gib = item["gpu_name"] or "", item["gpu_memory"] or 0
        source.add_listing(
            Listing(provider, instance, gpu_name, gpu_gib, item["gpu_count"], item["price"]),
            **_date_of(item["version"]),
            host_gib=item["memory"],
            disk_gb=item["disk_size"],
        )
    return source


def _can_be_rented(item: Item) -> bool:
    """Return whether a SkyPilot task can get the item at its price."""
    if _OTHER_PRODUCTS.intersection(item["flags"]):
        return False
    if item["provider"] == "runpod":
        return "-" in item["location"]  # the community cloud's listings have a country, and no data center
    if item["provider"] == "gcp" and item["instance_name"].startswith("n1-"):
        return can_host(item["instance_name"], item["cpu"], item["memory"], item["gpu_name"], item["gpu_count"])
    return True


def _date_of(version: str | None) -> dict[str, str]:
    """Return the date in a catalog's version, such as 20260818-42. A provider without a catalog was asked just now."""
    if version is None:
        return {"date": today().isoformat()}
    if built := re.match(r"(20\d\d)(0[1-9]|1[0-2])([0-3]\d)\b", version):
        return {"date": "-".join(built.groups())}
    return {"no_later_than": today().isoformat()}


def _query(spot: bool) -> tuple[list[Item], list[str]]:
    """Return gpuhunt's items, and a warning if some providers did not answer."""
    if find_spec("gpuhunt") is None:
        raise DryfitError(f"Live prices need gpuhunt. {install_line('prices')}")
    command = [sys.executable, "-P", "-m", __name__, *(["--spot"] if spot else [])]
    try:
        query = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise _failure(f"no answer in {TIMEOUT_SECONDS} s") from None
    remarks = query.stderr.splitlines()
    if query.returncode:
        raise _failure("".join(remarks[-1:])[:200] or "it stopped")
    items = json.loads(query.stdout)
    if not items and not spot:
        raise _failure("it listed nothing")
    missing = sorted(line.split()[3] for line in remarks if line.startswith("Failed to load "))
    return items, [f"gpuhunt could not load the prices of {', '.join(missing)}"] if missing else []


def _failure(reason: str) -> DryfitError:
    return DryfitError(f"gpuhunt gave no prices ({reason}). Check the connection, or drop --live-prices.")


def _print_items(spot: bool) -> None:
    import gpuhunt

    catalog = gpuhunt.default_catalog()
    found = catalog.query(min_gpu_count=1, spot=spot)
    versions = {provider: loaded.version for provider, loaded in catalog.catalog.items()}
    items = [
        {name: getattr(item, name) for name in _FIELDS} | {"version": versions.get(item.provider)} for item in found
    ]
    print(json.dumps(items))


if __name__ == "__main__":
    _print_items("--spot" in sys.argv)
