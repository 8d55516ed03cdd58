"""The commands that run things for real, and the one that compares results."""

from pathlib import Path
from typing import Annotated, Any

import typer

import dryfit
from dryfit._api.benchmarking import is_reporting_rank
from dryfit._cli.options import Debug, DeviceName, Json, Model, Output, with_workload
from dryfit._cli.running import FAILED_CHECK, INTERRUPTED, show, working
from dryfit._report.bench_report import bench_document
from dryfit._report.calibration_report import calibration_document
from dryfit._report.comparison_report import comparison_document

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
        show(result, lambda: bench_document(result), json)
    if result.interrupted:
        raise typer.Exit(INTERRUPTED)


@app.command()
def compare(
    a: Annotated[Path, typer.Argument(metavar="A", help="A result saved as JSON: the baseline.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The one to judge.")],
    fail_over: Annotated[
        float | None, typer.Option(metavar="PERCENT", help="Exit with 1 if B is worse by more, beyond the noise.")
    ] = None,
    json: Json = False,
    output: Output = None,
    debug: Debug = False,
) -> None:
    """Two results of one kind, or a prediction and a measurement, as ratios."""
    with working(debug):
        result = dryfit.compare(a, b, fail_over=fail_over, output=output)
    show(result, lambda: comparison_document(result), json)
    if result.failed:
        raise typer.Exit(FAILED_CHECK)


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
    show(result, lambda: calibration_document(result), json)
