"""The command line of `dryfit rank`."""

from typing import Annotated, Any

import typer

import dryfit
from dryfit._console.flags import Debug, Json, command_for
from dryfit._console.running import print_result, working

app = typer.Typer()

Models = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[MODEL]...", show_default=False, help="The models to run, or with --table the columns to keep."
    ),
]


@command_for(app, lambda: dryfit.rank)
def rank(models: Models = None, json: Json = False, debug: Debug = False, **options: Any) -> None:
    """Systems of 1 to 8 GPUs by speed, price and power. --gpu a,b keeps only those cards."""
    with working(debug):
        result = dryfit.rank(*models or (), **options)
    print_result(result, json)
