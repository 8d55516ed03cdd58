"""The command line of `dryfit split`."""

from typing import Any

import typer

import dryfit
from dryfit._console.flags import Debug, Json, Model, command_for
from dryfit._console.running import print_result, working

app = typer.Typer()


@command_for(app, lambda: dryfit.split)
def split(model: Model, json: Json = False, debug: Debug = False, **options: Any) -> None:
    """Find the best cut into pipeline stages. --gpu a,b names a GPU for each. MODEL may also be an info.json."""
    with working(debug):
        result = dryfit.split(model, **options)
    print_result(result, json)
