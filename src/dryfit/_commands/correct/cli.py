"""The command line of `dryfit correct`."""

from typing import Annotated, Any

import typer

import dryfit
from dryfit._console.flags import Debug, Json, command_for
from dryfit._console.running import print_result, working

app = typer.Typer()

Files = Annotated[list[str], typer.Argument(help="Results of validate or bench, or a smoke run's measured.json.")]


@command_for(app, lambda: dryfit.correct)
def correct(files: Files, json: Json = False, debug: Debug = False, **options: Any) -> None:
    """Turn your measured runs into a file that corrects later predictions, through --hardware."""
    with working(debug):
        result = dryfit.correct(*files, **options)
    print_result(result, json)
