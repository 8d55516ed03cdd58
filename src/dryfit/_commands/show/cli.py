"""The commands that need no model: they read files, or list what is built in."""

from pathlib import Path
from typing import Annotated

import typer

import dryfit
from dryfit._base.exit_status import FAILED_CHECK
from dryfit._console.flags import Debug, Json, Output
from dryfit._console.running import print_result, working

app = typer.Typer()


@app.command()
def show(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", show_default=False)],
    samples_per_step: Annotated[
        int | None, typer.Option(help="Of a memory log. Default: found from how the log repeats.")
    ] = None,
    json: Json = False,
    output: Output = None,
    debug: Debug = False,
) -> None:
    """Summarise saved results, traces, logs, manifests and tables. -o converts them."""
    with working(debug):
        result = dryfit.show(*files, samples_per_step=samples_per_step, output=output)
    print_result(result, json)


@app.command()
def compare(
    a: Annotated[Path, typer.Argument(metavar="A", help="The baseline: any file that `show` reads.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The one to judge.")],
    fail_over: Annotated[
        float | None, typer.Option(metavar="PERCENT", help="Exit with 1 if B is worse by more, beyond the noise.")
    ] = None,
    json: Json = False,
    output: Output = None,
    debug: Debug = False,
) -> None:
    """Two files of one kind, or a prediction and a measurement, as ratios."""
    with working(debug):
        result = dryfit.compare(a, b, fail_over=fail_over, output=output)
    print_result(result, json)
    if result.failed:
        raise typer.Exit(FAILED_CHECK)
