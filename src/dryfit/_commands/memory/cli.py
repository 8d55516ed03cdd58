"""The command line of `dryfit memory`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import dryfit
from dryfit._base.exit_status import FAILED_CHECK
from dryfit._console.flags import Debug, DeviceName, Json, Model, Output, with_workload
from dryfit._console.running import print_result, working

app = typer.Typer()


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
