"""The commands that trace a model and predict."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import dryfit
from dryfit._cli.options import Debug, DeviceName, Json, LivePrices, Model, Output, Prices, with_workload
from dryfit._cli.running import FAILED_CHECK, print_result, working
from dryfit._report.document import printable
from dryfit._report.profile_report import profile_document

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


@app.command()
@with_workload
def memory(
    model: Model,
    steps: Annotated[int | None, typer.Option(help="Steps in the timeline. Default: 2 for training, else 1.")] = None,
    expandable_segments: Annotated[
        bool, typer.Option("--expandable-segments", help="As with PYTORCH_ALLOC_CONF=expandable_segments:True.")
    ] = False,
    find_max_batch: Annotated[bool, typer.Option("--find-max-batch", help="Find the largest batch that fits.")] = False,
    find_max_seq: Annotated[bool, typer.Option("--find-max-seq", help="Find the longest length that fits.")] = False,
    remedies: Annotated[bool, typer.Option(help="If it does not fit, estimate what would help.")] = True,
    require_fit: Annotated[bool, typer.Option("--require-fit", help="Exit with 1 if it does not fit.")] = False,
    measure: Annotated[bool, typer.Option("--measure", help="Also run the steps here, and record them.")] = False,
    device: DeviceName = None,
    mib_csv: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write allocated MiB after each leaf module.")
    ] = None,
    json: Json = False,
    output: Output = None,
    debug: Debug = False,
    **workload: Any,
) -> None:
    """Memory over a step, and whether it fits."""
    with working(debug):
        try:
            result = dryfit.memory(
                model,
                steps=steps,
                expandable_segments=expandable_segments,
                find_max_batch=find_max_batch,
                find_max_seq=find_max_seq,
                remedies=remedies,
                require_fit=require_fit,
                measure=measure,
                device=device,
                mib_csv=mib_csv,
                output=output,
                **workload,
            )
        except dryfit.DoesNotFit as failure:
            result = failure.result
    print_result(result, json)
    if require_fit and not result.fits:
        raise typer.Exit(FAILED_CHECK)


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


@app.command()
@with_workload
def trace(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Where to save it.")],
    debug: Debug = False,
    **workload: Any,
) -> None:
    """Save a trace, which the other commands take as MODEL without importing torch."""
    with working(debug):
        recorded = dryfit.trace(model, output=output, **workload)
    print(printable(f"Saved {len(recorded.ops):,} ops to {output}"), file=sys.stderr)
