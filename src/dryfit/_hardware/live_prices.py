"""Fetches current prices with gpuhunt.

It runs in a child process, because its downloads have no time-out and Python would wait for their threads on exit.
"""

import json
import subprocess
import sys
from importlib.util import find_spec
from typing import NamedTuple

from dryfit._base.errors import DryfitError, install_line

TIMEOUT_SECONDS = 30
_PROVIDERS = {"lambdalabs": "lambda", "vastai": "vast"}  # as SkyPilot and the built-in prices name them


class Listing(NamedTuple):
    provider: str
    instance: str
    gpu_name: str
    gpu_gib: float
    gpus: int
    usd_per_hour: float


def live_listings() -> tuple[list[Listing], list[str]]:
    """Return gpuhunt's listings, and a warning if some providers did not answer."""
    if find_spec("gpuhunt") is None:
        raise DryfitError(f"Live prices need gpuhunt. {install_line('prices')}")
    command = [sys.executable, "-P", "-m", __name__]
    try:
        query = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise _failure(f"no answer in {TIMEOUT_SECONDS} s") from None
    remarks = query.stderr.splitlines()
    if query.returncode:
        raise _failure("".join(remarks[-1:])[:200] or "it stopped")
    listings = [Listing(*fields) for fields in json.loads(query.stdout)]
    if not listings:
        raise _failure("it listed nothing")
    missing = sorted(line.split()[3] for line in remarks if line.startswith("Failed to load "))
    return listings, [f"gpuhunt could not load the prices of {', '.join(missing)}"] if missing else []


def _failure(reason: str) -> DryfitError:
    return DryfitError(f"gpuhunt gave no prices ({reason}). Check the connection, or drop --live-prices.")


def _print_listings() -> None:
    import gpuhunt

    listings = [
        Listing(
            _PROVIDERS.get(item.provider, item.provider),
            item.instance_name,
            item.gpu_name or "",
            item.gpu_memory or 0,
            item.gpu_count,
            item.price,
        )
        for item in gpuhunt.query(min_gpu_count=1, spot=False)
    ]
    print(json.dumps(listings))


if __name__ == "__main__":
    _print_listings()
