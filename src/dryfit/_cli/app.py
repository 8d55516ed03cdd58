"""The typer application that holds all the commands."""

import logging
import sys
from typing import Annotated, Any

import typer

from dryfit._base.exit_status import BAD_INPUT
from dryfit._commands.bench import cli as bench
from dryfit._commands.calibrate import cli as calibrate
from dryfit._commands.catalog import cli as catalog
from dryfit._commands.correct import cli as correct
from dryfit._commands.memory import cli as memory
from dryfit._commands.plan import cli as plan
from dryfit._commands.profile import cli as profile
from dryfit._commands.rank import cli as rank
from dryfit._commands.run import cli as dry_run
from dryfit._commands.serve import cli as serve
from dryfit._commands.show import cli as show
from dryfit._commands.speed import cli as speed
from dryfit._commands.split import cli as split
from dryfit._commands.trace import cli as trace
from dryfit._commands.validate import cli as validate
from dryfit._commands.weights import cli as weights
from dryfit._console.running import print_error

# It is click's class or typer's copy of it, depending on typer's version.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for _command in (
    dry_run,
    plan,
    serve,
    profile,
    memory,
    speed,
    rank,
    split,
    trace,
    bench,
    calibrate,
    validate,
    correct,
    show,
    catalog,
):
    app.add_typer(_command.app)
app.add_typer(weights.app, name="weights")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"dryfit {version('dryfit')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """What a PyTorch model will cost, before you rent the GPU."""


def run() -> int | None:
    """Run the command line and return its exit status. A usage error gets one line, as all other bad input does."""
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # it remarks on its font cache, and on a read-only home
    try:
        status: int | None = app(prog_name="dryfit", standalone_mode=False)
    except _UsageError as error:
        if reason := error.format_message():  # there is none once the help has been printed
            sentence = reason if reason.endswith(("?", ")")) else f"{reason.rstrip('.')}."
            is_scripts = sys.argv[1:2] == ["run"] and "--" not in sys.argv and reason.startswith("No such option")
            advice = "A script's own arguments go after --." if is_scripts else "--help lists the flags."
            print_error(f"{sentence} {advice}")
        return BAD_INPUT
    return status
