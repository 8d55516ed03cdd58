"""The command line of `dryfit calibrate`."""

from typing import Annotated

import typer

import dryfit
from dryfit._console.flags import Debug, DeviceName, Json, Output
from dryfit._console.running import print_result, working

app = typer.Typer()


@app.command()
def calibrate(
    device: DeviceName = None,
    rounds: Annotated[int | None, typer.Option(help="Timings of each kernel. Default: 3.")] = None,
    json: Json = False,
    output: Output = None,
    debug: Debug = False,
) -> None:
    """Time a suite of kernels on this machine, and save it as the card `local`."""
    with working(debug, spinner=False):
        result = dryfit.calibrate(device=device, rounds=rounds, output=output)
    print_result(result, json)
