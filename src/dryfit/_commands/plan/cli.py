"""The command line of `dryfit plan`."""

from typing import Any

import typer

import dryfit
from dryfit._console.flags import Debug, Json, Model, command_for
from dryfit._console.running import print_result, working

app = typer.Typer()


@command_for(app, lambda: dryfit.plan)
def plan(model: Model, json: Json = False, debug: Debug = False, **options: Any) -> None:
    """What to rent for a job, how to run it, and its hours and dollars."""
    with working(debug):
        result = dryfit.plan(model, **options)
    print_result(result, json)
