"""The options that several `weights` commands share."""

import os
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from dryfit._base.errors import DryfitError
from dryfit._base.text_file import FilePath
from dryfit._commands.weights import view  # noqa: F401  (importing registers the layout)
from dryfit._report.output import Destination, check_destinations
from dryfit._workload.option import Option

MAX_THREADS = 16  # each holds some tens of MiB, and no disk keeps up with more

Threads = Annotated[
    int | None,
    Field(ge=1, le=MAX_THREADS),
    Option("Threads to work on.", default=f"one for each core, {MAX_THREADS} at most"),
]
ConfigSource = Annotated[FilePath | None, Option("Where the config is, if the cache has none.", metavar="MODEL")]
Legacy = Annotated[bool, Option("The format from before March 2024.")]
KeepNames = Annotated[bool, Option("A plain cache of any model, under its own names.")]
Force = Annotated[bool, Option("Replace what this command wrote there before.")]


def default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_THREADS)


def check_chartless_destination(output: Destination, *inputs: object) -> None:
    """Check the output path of a command that has no chart, and refuse an image before any work."""
    check_destinations(output, inputs=inputs)
    if output is not None and os.fspath(output).lower().endswith((".svg", ".png")):
        raise DryfitError(f"This command has no chart to write to {output}. Use .json, .csv, .md or .html.")


def listed(names: str | Sequence[str] | None) -> list[str]:
    """Return the distinct names in a flag that may be repeated and may hold commas."""
    joined = names if isinstance(names, str) else ",".join(names or ())
    return list(dict.fromkeys(name.strip() for name in joined.split(",") if name.strip()))
