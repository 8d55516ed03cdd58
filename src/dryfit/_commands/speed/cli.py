"""The command line of `dryfit speed`."""

from typing import Any

import typer

import dryfit
from dryfit._console.flags import Debug, Json, Model, command_for
from dryfit._console.running import print_result, working

app = typer.Typer()


@command_for(app, lambda: dryfit.speed)
def speed(model: Model, json: Json = False, debug: Debug = False, **options: Any) -> None:
    """Predict one step's time, with its range and its bottleneck."""
    with working(debug):
        result = dryfit.speed(model, **options)
    print_result(result, json)
