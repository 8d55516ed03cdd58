"""The command lines of `dryfit models` and `dryfit hardware`."""

from pathlib import Path
from typing import Annotated

import typer

import dryfit
from dryfit._console.flags import Debug, Json, LivePrices, Output, Prices
from dryfit._console.running import print_result, working

app = typer.Typer()


@app.command()
def models(json: Json = False, output: Output = None, debug: Debug = False) -> None:
    """The models that work by name, offline."""
    with working(debug):
        result = dryfit.models(output=output)
    print_result(result, json)


@app.command()
def hardware(
    hardware: Annotated[Path | None, typer.Option(metavar="FILE", help="Cards of your own.")] = None,
    prices: Prices = None,
    live_prices: LivePrices = False,
    json: Json = False,
    output: Output = None,
    debug: Debug = False,
) -> None:
    """The GPUs and their prices."""
    with working(debug):
        result = dryfit.hardware(hardware=hardware, prices=prices, live_prices=live_prices, output=output)
    print_result(result, json)
