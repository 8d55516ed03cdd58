"""The command line of `dryfit trace`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import dryfit
from dryfit._console.flags import Debug, Model, with_workload
from dryfit._console.running import working
from dryfit._report.document import printable

app = typer.Typer()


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
