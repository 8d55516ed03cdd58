"""The command line of `dryfit plan`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import dryfit
from dryfit._console.flags import Debug, Json, LivePrices, Model, Output, Prices, with_workload
from dryfit._console.running import print_result, working

app = typer.Typer()


@app.command()
@with_workload
def plan(
    model: Model,
    tokens: Annotated[float | None, typer.Option(help="The job's size in tokens, such as 1e9.")] = None,
    samples: Annotated[float | None, typer.Option(help="The job's size in samples.")] = None,
    epochs: Annotated[float | None, typer.Option(help="Passes over them. Default: 1.")] = None,
    global_batch: Annotated[
        int | None, typer.Option(help="Samples in an optimizer step. Default: about 2^19 tokens, else 256.")
    ] = None,
    budget: Annotated[float | None, typer.Option(metavar="USD", help="The most that it may cost.")] = None,
    deadline: Annotated[str | None, typer.Option(metavar="TIME", help="Hours, or such as 90m, 36h or 3d.")] = None,
    max_gpus: Annotated[int | None, typer.Option(help="The most GPUs to use. Default: 1024.")] = None,
    provider: Annotated[str | None, typer.Option(help="Rent only from these, named with commas.")] = None,
    by: Annotated[str | None, typer.Option(help="cost, time or energy. Default: cost.")] = None,
    exact: Annotated[bool, typer.Option("--exact", help="Retrace and prove every row, however long it takes.")] = False,
    prices: Prices = None,
    live_prices: LivePrices = False,
    emit: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the files that run the best plan.")] = None,
    json: Json = False,
    output: Output = None,
    debug: Debug = False,
    **workload: Any,
) -> None:
    """The set-ups that fit, with hours and dollars, cheapest first."""
    goal: Any = by
    with working(debug):
        result = dryfit.plan(
            model,
            tokens=tokens,
            samples=samples,
            epochs=epochs,
            global_batch=global_batch,
            budget=budget,
            deadline=deadline,
            max_gpus=max_gpus,
            provider=provider,
            by=goal,
            exact=exact,
            emit=emit,
            prices=prices,
            live_prices=live_prices,
            output=output,
            **workload,
        )
    print_result(result, json)
