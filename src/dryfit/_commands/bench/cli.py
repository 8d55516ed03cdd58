"""The command line of `dryfit bench`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import dryfit
from dryfit._base.exit_status import INTERRUPTED
from dryfit._console.flags import Debug, DeviceName, Json, Model, Output, with_workload
from dryfit._console.running import print_result, working

app = typer.Typer()


@app.command()
@with_workload
def bench(
    model: Model,
    batch: Annotated[str | None, typer.Option(help="A micro-batch, or several with commas. Default: 1.")] = None,
    precision: Annotated[
        str | None, typer.Option(help="One, or several with commas. Default: the model's own.")
    ] = None,
    variant: Annotated[
        str | None, typer.Option(help="eager, compiled; for uniskip padded, packed, trimmed. Several with commas.")
    ] = None,
    null_fraction: Annotated[str | None, typer.Option(help="uniskip's share of null steps, such as 0,0.5.")] = None,
    lengths: Annotated[
        str | None, typer.Option(help="uniskip's lengths: fixed, uniform, geometric, a range 3-20, or a list.")
    ] = None,
    phase: Annotated[
        str | None, typer.Option(help="forward, forward+backward, step; with commas. Default: the first two.")
    ] = None,
    layers: Annotated[bool, typer.Option("--layers", help="Also time each module.")] = False,
    device: DeviceName = None,
    time_budget: Annotated[float | None, typer.Option(help="Seconds to spend on a row at most. Default: 3.")] = None,
    log: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a plain benchmark log.")] = None,
    json: Json = False,
    output: Output = None,
    debug: Debug = False,
    **workload: Any,
) -> None:
    """Time the model on this machine."""
    from dryfit._commands.bench.api import is_reporting_rank

    with working(debug, spinner=False):
        result = dryfit.bench(
            model,
            batch=batch,
            precision=precision,
            variant=variant,
            null_fraction=null_fraction,
            lengths=lengths,
            phase=phase,
            layers=layers,
            device=device,
            time_budget=time_budget,
            log=log,
            output=output,
            **workload,
        )
    if is_reporting_rank(result):
        print_result(result, json)
    if result.interrupted:
        raise typer.Exit(INTERRUPTED)
