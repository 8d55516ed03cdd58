"""The command line of `dryfit split`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import dryfit
from dryfit._console.flags import Debug, Json, Model, Output, with_workload
from dryfit._console.running import print_result, working

app = typer.Typer()


@app.command()
@with_workload
def split(
    model: Model,
    parts: Annotated[int | None, typer.Option(help="How many stages.")] = None,
    by: Annotated[str | None, typer.Option(help="flops, time or memory. Default: time with --gpu, else flops.")] = None,
    whole_blocks: Annotated[bool, typer.Option("--whole-blocks", help="Never cut inside a repeated block.")] = False,
    export: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write 0.pt2, 1.pt2, ... and info.json, with real weights.")
    ] = None,
    device_map: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a map for from_pretrained. Blocks then stay whole.")
    ] = None,
    json: Json = False,
    output: Output = None,
    debug: Debug = False,
    **workload: Any,
) -> None:
    """The best cut into pipeline stages. --gpu a,b names a card for each. MODEL may also be an info.json."""
    measure: Any = by
    with working(debug):
        result = dryfit.split(
            model,
            parts=parts,
            by=measure,
            whole_blocks=whole_blocks,
            export=export,
            device_map=device_map,
            output=output,
            **workload,
        )
    print_result(result, json)
