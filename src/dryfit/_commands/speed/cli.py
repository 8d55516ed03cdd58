"""The command line of `dryfit speed`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import dryfit
from dryfit._console.flags import Debug, Json, Model, Output, with_workload
from dryfit._console.running import print_result, working

app = typer.Typer()


@app.command()
@with_workload
def speed(
    model: Model,
    perfetto: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the step as a Chrome trace.")] = None,
    json: Json = False,
    output: Output = None,
    debug: Debug = False,
    **workload: Any,
) -> None:
    """One set-up's step time, with its range and what bounds it."""
    with working(debug):
        result = dryfit.speed(model, perfetto=perfetto, output=output, **workload)
    print_result(result, json)
