"""The command line of `dryfit profile`."""

from typing import Annotated, Any

import typer

import dryfit
from dryfit._commands.profile.view import profile_document
from dryfit._console.flags import Debug, Json, Model, Output, with_workload
from dryfit._console.running import print_result, working

app = typer.Typer()


@app.command()
@with_workload
def profile(
    model: Model,
    depth: Annotated[int | None, typer.Option(help="Levels of the module tree to list.")] = None,
    by: Annotated[str, typer.Option(help="The view: module or operator.")] = "module",
    json: Json = False,
    output: Output = None,
    debug: Debug = False,
    **workload: Any,
) -> None:
    """Each layer's shapes, parameters, FLOPs and bytes moved."""
    view: Any = by
    with working(debug):
        result = dryfit.profile(model, depth=depth, by=view, output=output, **workload)
    print_result(result, json, lambda _: profile_document(result, view, depth))
