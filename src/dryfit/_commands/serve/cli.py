"""The command line of `dryfit serve`."""

from typing import Any

import typer

import dryfit
from dryfit._console.flags import Debug, Json, Model, command_for
from dryfit._console.running import print_result, working

app = typer.Typer()


@command_for(app, lambda: dryfit.serve)
def serve(model: Model, json: Json = False, debug: Debug = False, **options: Any) -> None:
    """How many users an engine such as vLLM serves, at what latency and price."""
    with working(debug):
        result = dryfit.serve(model, **options)
    print_result(result, json)
