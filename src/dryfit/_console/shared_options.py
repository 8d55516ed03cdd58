"""Options that several commands have, apart from the workload's."""

from collections.abc import Sequence
from typing import Annotated

from dryfit._base.text_file import FilePath
from dryfit._workload.option import Option

OUTPUT = "output"  # the group of the options that say what to write
LOAD, LIMITS, ENGINE = "load", "limits", "engine"  # the groups of `serve`

Output = Annotated[
    FilePath | None,
    Option("Also write .json, .csv, .md, .html, .svg or .png.", metavar="FILE", short_flag="-o", group=OUTPUT),
]
Prices = Annotated[
    FilePath | Sequence[FilePath] | None,
    Option("Your prices, or a SkyPilot catalog. It may be repeated.", metavar="FILE", repeats=True),
]
LivePrices = Annotated[bool, Option("Fetch today's prices with gpuhunt.")]
DeviceName = Annotated[str | None, Option("cpu, cuda, cuda:N or mps.", default="the best that is here")]
