"""The options that narrow the offers of `plan` and `serve`."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import BeforeValidator

from dryfit._commands.plan.machines import Vendor
from dryfit._workload.option import Option


def _lowered(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


Providers = Annotated[str | Sequence[str] | None, Option("Rent only from these, named with commas.", metavar="NAMES")]
VendorName = Annotated[Vendor | None, BeforeValidator(_lowered), Option("Use only this maker's GPUs.")]
