"""The command lines of `dryfit show` and `dryfit compare`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import dryfit
from dryfit._base.exit_status import FAILED_CHECK
from dryfit._console.flags import Debug, Json, command_for
from dryfit._console.running import print_result, working

app = typer.Typer()

Files = Annotated[list[Path], typer.Argument(metavar="FILE...", show_default=False)]
Baseline = Annotated[Path, typer.Argument(metavar="A", help="The baseline: any file that `show` reads.")]
Candidate = Annotated[Path, typer.Argument(metavar="B", help="The file to compare with it.")]


@command_for(app, lambda: dryfit.show)
def show(files: Files, json: Json = False, debug: Debug = False, **options: Any) -> None:
    """Summarise saved results, traces, logs, benchmarks, manifests and tables. -o converts them."""
    with working(debug):
        result = dryfit.show(*files, **options)
    print_result(result, json)


@command_for(app, lambda: dryfit.compare)
def compare(a: Baseline, b: Candidate, json: Json = False, debug: Debug = False, **options: Any) -> None:
    """Compare two files of one kind, or a prediction and a measurement, as ratios."""
    with working(debug):
        result = dryfit.compare(a, b, **options)
    print_result(result, json)
    if result.failed:
        raise typer.Exit(FAILED_CHECK)
