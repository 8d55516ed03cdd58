"""The command line of `dryfit rank`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import dryfit
from dryfit._console.flags import Debug, Json, LivePrices, Output, Prices, with_workload
from dryfit._console.running import print_result, working

app = typer.Typer()


@app.command()
@with_workload
def rank(
    models: Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...", show_default=False)] = None,
    table: Annotated[Path | None, typer.Option(metavar="FILE", help="Rank measured systems instead.")] = None,
    by: Annotated[str, typer.Option(help="throughput, per-dollar or per-watt.")] = "throughput",
    baseline: Annotated[str | None, typer.Option(help="The system to compare with. Default: the slowest.")] = None,
    max_gpus: Annotated[int | None, typer.Option(help="Leave out larger systems.")] = None,
    max_watts: Annotated[float | None, typer.Option(help="Leave out hungrier systems.")] = None,
    max_price: Annotated[float | None, typer.Option(help="Dollars an hour, or for a table to buy.")] = None,
    pareto: Annotated[bool, typer.Option("--pareto", help="Keep only the Pareto front.")] = False,
    prices: Prices = None,
    live_prices: LivePrices = False,
    export_table: Annotated[Path | None, typer.Option(metavar="FILE", help="Write what --table reads.")] = None,
    json: Json = False,
    output: Output = None,
    debug: Debug = False,
    **workload: Any,
) -> None:
    """Systems of 1 to 8 GPUs by speed, price and power. --gpu a,b keeps only those cards."""
    order: Any = by
    with working(debug):
        result = dryfit.rank(
            *models or (),
            table=table,
            by=order,
            baseline=baseline,
            max_gpus=max_gpus,
            max_watts=max_watts,
            max_price=max_price,
            pareto=pareto,
            prices=prices,
            live_prices=live_prices,
            export_table=export_table,
            output=output,
            **workload,
        )
    print_result(result, json)
