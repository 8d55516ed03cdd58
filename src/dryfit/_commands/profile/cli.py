"""The command line of `dryfit profile`."""

from typing import Any

import typer

import dryfit
from dryfit._commands.profile.view import profile_document
from dryfit._console.flags import Debug, Json, Model, command_for
from dryfit._console.running import print_result, working

app = typer.Typer()


@command_for(app, lambda: dryfit.profile)
def profile(model: Model, json: Json = False, debug: Debug = False, **options: Any) -> None:
    """Count each layer's parameters, FLOPs and bytes moved."""
    with working(debug):
        result = dryfit.profile(model, **options)
    print_result(result, json, lambda _: profile_document(result, options.get("by", "module"), options.get("depth")))
