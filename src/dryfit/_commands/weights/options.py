"""The checked options of the `weights` commands."""

import os
from collections.abc import Sequence

from pydantic import BaseModel, Field

from dryfit._base.errors import DryfitError
from dryfit._commands.weights import view  # noqa: F401  (importing registers the layout)
from dryfit._commands.weights.result import Method
from dryfit._report.output import Destination, check_destinations

MAX_THREADS = 16  # each holds some tens of MiB, and no disk keeps up with more


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_THREADS)


class WeightOptions(BaseModel):
    method: Method = "refined"
    threads: int = Field(default_factory=_usable_cores, ge=1, le=MAX_THREADS)
    tokens: int = Field(default=4096, ge=2, le=2**24)
    window: int | None = Field(default=None, ge=2, le=2**20)


def check_chartless_destination(output: Destination, *inputs: object) -> None:
    """Before the work, which would otherwise be done and then end in an error."""
    check_destinations(output, inputs=inputs)
    if output is not None and os.fspath(output).lower().endswith((".svg", ".png")):
        raise DryfitError(f"This command has no chart to write to {output}. Use .json, .csv, .md or .html.")


def listed(names: str | Sequence[str] | None) -> list[str]:
    """A flag may be repeated, and may hold several names with commas."""
    joined = names if isinstance(names, str) else ",".join(names or ())
    return list(dict.fromkeys(name.strip() for name in joined.split(",") if name.strip()))
