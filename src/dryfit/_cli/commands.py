"""All the commands, under one name."""

import logging
from importlib.metadata import version
from typing import Annotated

import typer

from dryfit._cli import measuring, predicting, showing, weights
from dryfit._cli.running import BAD_INPUT, print_error

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(predicting.app)
app.add_typer(measuring.app)
app.add_typer(showing.app)
app.add_typer(weights.app, name="weights")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"dryfit {version('dryfit')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """What a PyTorch model will cost, before you rent the GPU."""


def run() -> int | None:
    """The exit status. A flag that cannot be parsed gets one line, as all other bad input does."""
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # it remarks on its font cache, and on a read-only home
    try:
        status: int | None = app(prog_name="dryfit", standalone_mode=False)
    except typer.TyperException as error:
        if reason := error.format_message():  # there is none once the help has been printed
            print_error(f"{reason.rstrip('.')}{'.' * (not reason.endswith(('?', ')')))} --help lists the flags.")
        return BAD_INPUT
    return status
