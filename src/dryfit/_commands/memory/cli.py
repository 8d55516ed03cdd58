"""The command line of `dryfit memory`."""

from typing import Any

import typer

import dryfit
from dryfit._base.exit_status import FAILED_CHECK
from dryfit._console.flags import Debug, Json, Model, command_for
from dryfit._console.running import print_result, working

app = typer.Typer()


@command_for(app, lambda: dryfit.memory)
def memory(model: Model, json: Json = False, debug: Debug = False, **options: Any) -> None:
    """Predict memory over a step, and whether it fits."""
    with working(debug):
        try:
            result = dryfit.memory(model, **options)
        except dryfit.DoesNotFit as failure:
            result = failure.result
    print_result(result, json)
    if options.get("require_fit") and not result.fits:
        raise typer.Exit(FAILED_CHECK)
