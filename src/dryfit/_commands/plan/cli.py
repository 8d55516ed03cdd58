"""The command line of `dryfit plan`."""

from typing import Annotated, Any

import typer

import dryfit
from dryfit._console.flags import Debug, Json, Model, command_for
from dryfit._console.running import print_result, working

app = typer.Typer()
Verbose = Annotated[
    bool, typer.Option("--verbose", metavar="", help="Show every card and every assumption.", rich_help_panel="Output")
]


@command_for(app, lambda: dryfit.plan)
def plan(model: Model, verbose: Verbose = False, json: Json = False, debug: Debug = False, **options: Any) -> None:
    """What to rent for a job, how to run it, and its hours and dollars."""
    with working(debug):
        result = dryfit.plan(model, **options)
    from dryfit._commands.plan.view import plan_document, verbose_document

    print_result(result, json, verbose_document if verbose else plan_document)
