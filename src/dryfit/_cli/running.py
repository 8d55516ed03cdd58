"""What every command does around its call: keep standard output for the result, and word errors."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator

import typer
from rich.console import Console

from dryfit._record.errors import DryfitError
from dryfit._record.results import Record
from dryfit._report.document import Document
from dryfit._report.terminal import plain, print_document

FAILED_CHECK = 1
BAD_INPUT = 2
INTERRUPTED = 130


@contextlib.contextmanager
def working(debug: bool, *, spinner: bool = True) -> Iterator[None]:
    """Work that draws a progress bar of its own turns the spinner off."""
    console = Console(stderr=True, highlight=False)
    progress = console.status("Working") if spinner and console.is_terminal else contextlib.nullcontext()
    try:
        with progress, contextlib.redirect_stdout(sys.stderr):  # a model may print
            yield
    except DryfitError as error:
        if debug:
            traceback.print_exc()
        console.print(plain("Error:", "bold red"), plain(str(error)), soft_wrap=True)
        raise typer.Exit(BAD_INPUT) from error


def show(result: Record, document: Callable[[], Document], as_json: bool) -> None:
    if as_json:
        print(result.to_json())
    else:
        print_document(document())
