"""Runs a command's work and prints its result or its error."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator

import typer

from dryfit._base.errors import DryfitError
from dryfit._base.exit_status import BAD_INPUT
from dryfit._report.document import Document
from dryfit._report.progress import progress
from dryfit._report.views import Layout, document_of
from dryfit._results.base import Answer


def print_error(message: str) -> None:
    from rich.console import Console

    from dryfit._report.terminal import plain

    Console(stderr=True, highlight=False).print(plain("Error:", "bold red"), plain(message), soft_wrap=True)


@contextlib.contextmanager
def working(debug: bool, *, spinner: bool = True) -> Iterator[None]:
    """Show a spinner, send stray prints to standard error, and turn a DryfitError into exit status 2.

    Work that draws its own progress bar passes `spinner=False`.
    """
    bar = progress("Working") if spinner else contextlib.nullcontext()
    try:
        with bar, contextlib.redirect_stdout(sys.stderr):  # a model may print
            yield
    except DryfitError as error:
        if debug:
            traceback.print_exc()
        print_error(str(error))
        raise typer.Exit(BAD_INPUT) from error


def _as_text(document: Document) -> str:
    from dryfit._report.terminal import to_terminal  # --json does not wait for rich

    return to_terminal(document)


def print_result(result: Answer, as_json: bool, layout: Layout = document_of) -> None:
    """Print the result as JSON or as text. A closed pipe, as from `head`, does not change the exit status."""
    try:
        print(result.to_json() if as_json else _as_text(layout(result)), flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits
        if not isinstance(error, BrokenPipeError):
            print_error(f"Cannot write the result: {error.strerror}. Send it to another place.")
            raise typer.Exit(BAD_INPUT) from error
