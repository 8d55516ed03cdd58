"""The command line of `dryfit trace`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import dryfit
from dryfit._base.printable import printable
from dryfit._console.flags import Debug, Model, command_for
from dryfit._console.running import working

app = typer.Typer()

TraceFile = Annotated[
    Path, typer.Option("--output", "-o", metavar="FILE", help="Where to save it.", rich_help_panel="Output")
]


@command_for(app, lambda: dryfit.trace)
def trace(model: Model, output: TraceFile, debug: Debug = False, **options: Any) -> None:
    """Save a trace, which the other commands take as MODEL without importing torch."""
    with working(debug):
        recorded = dryfit.trace(model, output=output, **options)
    for warning in recorded.warnings:
        print(printable(f"Warning: {warning}"), file=sys.stderr)
    print(printable(f"Saved {len(recorded.ops):,} ops to {output}"), file=sys.stderr)
