"""The command line of `dryfit bench`."""

from typing import Any

import typer

import dryfit
from dryfit._base.exit_status import INTERRUPTED
from dryfit._console.flags import Debug, Json, Model, command_for
from dryfit._console.running import print_result, working

app = typer.Typer()


@command_for(app, lambda: dryfit.bench)
def bench(model: Model, json: Json = False, debug: Debug = False, **options: Any) -> None:
    """Time the model on this machine."""
    from dryfit._commands.bench.api import is_reporting_rank

    with working(debug, spinner=False):
        result = dryfit.bench(model, **options)
    if is_reporting_rank(result):
        print_result(result, json)
    if result.interrupted:
        raise typer.Exit(INTERRUPTED)
