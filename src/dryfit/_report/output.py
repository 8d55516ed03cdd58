"""Writes a result in the format that a file's extension names."""

import os
from collections.abc import Callable
from pathlib import Path

from dryfit._record.errors import DryfitError
from dryfit._record.files import write_atomically
from dryfit._record.results import Record
from dryfit._report.charts import draw
from dryfit._report.document import Document
from dryfit._report.page import to_html
from dryfit._report.text_files import to_csv, to_markdown

Destination = str | os.PathLike[str] | None

_RENDERERS: dict[str, Callable[[Document], str | bytes]] = {
    ".csv": to_csv,
    ".md": to_markdown,
    ".html": to_html,
    ".svg": lambda document: draw(document, "svg"),
    ".png": lambda document: draw(document, "png"),
}


def check_destination(output: Destination) -> None:
    """Call it before the work, so that a slip in the name costs nothing."""
    if output is None:
        return
    path = Path(output)
    if path.suffix.lower() not in (".json", *_RENDERERS):
        raise DryfitError(f"The format of {path} is not known. End its name in .json, {', '.join(_RENDERERS)}.")
    check_folder(path)


def check_folder(output: Destination) -> None:
    if output is not None and not Path(output).parent.is_dir():
        raise DryfitError(f"Cannot write {output}: there is no folder {Path(output).parent}. Make it first.")


def write_output(output: Destination, result: Record, document: Callable[[], Document]) -> None:
    if output is None:
        return
    suffix = Path(output).suffix.lower()
    if suffix == ".json":
        write_atomically(output, result.to_json() + "\n")
        return
    laid_out = document()
    if suffix in (".svg", ".png") and laid_out.chart is None:
        raise DryfitError(f"This result has no chart to write to {output}. Use .json, .csv, .md or .html.")
    write_atomically(output, _RENDERERS[suffix](laid_out))
