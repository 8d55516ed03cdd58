"""The command line of `dryfit run`."""

from typing import Annotated, Any

import typer

import dryfit
from dryfit._base.exit_status import FAILED_CHECK
from dryfit._console.flags import Debug, Json, command_for
from dryfit._console.running import print_result, working

app = typer.Typer()

_Words = Annotated[
    list[str] | None,
    typer.Argument(metavar="SCRIPT [-- ARGS]", show_default=False, help="A Python file, and after -- its arguments."),
]


@command_for(app, lambda: dryfit.run)
def run(argv: _Words = None, json: Json = False, debug: Debug = False, **options: Any) -> None:
    """Dry-run your own script, unedited, on a GPU that you do not have."""
    argv = list(argv or ())
    script = None if "module" in options or not argv else argv.pop(0)
    with working(debug, spinner=False):
        try:
            result = dryfit.run(script, argv=argv, debug=debug, **options)
        except dryfit.DoesNotFit as failure:
            result = failure.result  # type: ignore[assignment]
    print_result(result, json)
    if options.get("require_fit") and not result.fits:
        raise typer.Exit(FAILED_CHECK)
