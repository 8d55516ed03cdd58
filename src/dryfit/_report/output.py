"""Writes a result in the format that a file's extension names."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from dryfit._base.errors import DryfitError
from dryfit._base.files import write_atomically
from dryfit._base.input_files import refuse_input_as_output
from dryfit._report.charts import draw
from dryfit._report.document import Document
from dryfit._report.page import to_html
from dryfit._report.text_files import to_csv, to_markdown
from dryfit._report.views import Layout, document_of
from dryfit._results.base import Answer

Destination = str | os.PathLike[str] | None

_RENDERERS: dict[str, Callable[[Document], str | bytes]] = {
    ".csv": to_csv,
    ".md": to_markdown,
    ".html": to_html,
    ".svg": lambda document: draw(document, "svg"),
    ".png": lambda document: draw(document, "png"),
}


def check_destinations(output: Destination, *others: Destination, inputs: Sequence[object] = ()) -> None:
    """Refuse output paths that cannot or must not be written. Call it first, so that a typo wastes no work.

    `output` is for the result and `others` are for files of a fixed format. None may belong to one of the `inputs`.
    """
    if output is not None and Path(output).suffix.lower() not in (".json", *_RENDERERS):
        raise DryfitError(f"The format of {output} is not known. End its name in .json, {', '.join(_RENDERERS)}.")
    paths = [path for path in (output, *others) if path is not None]
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise DryfitError(f"{paths[-1]} is named for two outputs. Give each a file of its own.")
    for path in paths:
        from dryfit._hardware.hardware_file import calibration_path  # `weights` needs no GPUs otherwise

        if not os.path.isdir(Path(path).parent):  # noqa: PTH112  (Path.is_dir raises for a very long name)
            raise DryfitError(f"Cannot write {path}: there is no folder {Path(path).parent}. Make it first.")
        refuse_input_as_output(path, [*inputs, calibration_path()] if inputs else [])


def write_output(output: Destination, result: Answer, layout: Layout = document_of) -> None:
    if output is None:
        return
    suffix = Path(output).suffix.lower()
    if suffix == ".json":
        write_atomically(output, result.to_json() + "\n")
        return
    document = layout(result)
    if suffix in (".svg", ".png") and not document.charted():
        raise DryfitError(f"This result has no chart to write to {output}. Use .json, .csv, .md or .html.")
    write_atomically(output, _RENDERERS[suffix](document))
