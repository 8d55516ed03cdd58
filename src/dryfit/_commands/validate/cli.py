"""The command line of `dryfit validate`."""

from typing import Any

import typer

import dryfit
from dryfit._base.exit_status import FAILED_CHECK, INTERRUPTED
from dryfit._console.flags import Debug, Json, command_for
from dryfit._console.running import print_result, working

app = typer.Typer()


@command_for(app, lambda: dryfit.validate)
def validate(json: Json = False, debug: Debug = False, **options: Any) -> None:
    """Run a fixed suite on this machine's device, and set each prediction beside its measurement."""
    with working(debug, spinner=False):
        result = dryfit.validate(**options, debug=debug)
    print_result(result, json)
    if result.interrupted:
        raise typer.Exit(INTERRUPTED)
    if not result.checks:
        raise typer.Exit(FAILED_CHECK)
