"""The command line of `dryfit calibrate`."""

from typing import Any

import typer

import dryfit
from dryfit._console.flags import Debug, Json, command_for
from dryfit._console.running import print_result, working

app = typer.Typer()


@command_for(app, lambda: dryfit.calibrate)
def calibrate(json: Json = False, debug: Debug = False, **options: Any) -> None:
    """Time a suite of kernels on this machine, and save it as the GPU `local`."""
    with working(debug, spinner=False):
        result = dryfit.calibrate(**options)
    print_result(result, json)
