"""The command lines of `dryfit models` and `dryfit hardware`."""

from typing import Any

import typer

import dryfit
from dryfit._console.flags import Debug, Json, command_for
from dryfit._console.running import print_result, working

app = typer.Typer()


@command_for(app, lambda: dryfit.models)
def models(json: Json = False, debug: Debug = False, **options: Any) -> None:
    """List the built-in models, which work offline."""
    with working(debug):
        result = dryfit.models(**options)
    print_result(result, json)


@command_for(app, lambda: dryfit.hardware)
def hardware(json: Json = False, debug: Debug = False, **options: Any) -> None:
    """List the GPUs and their prices."""
    with working(debug):
        result = dryfit.hardware(**options)
    print_result(result, json)
