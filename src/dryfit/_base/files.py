"""Writing output files."""

import csv
import io
import json
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dryfit._base.errors import DryfitError


def name_of(path: str | os.PathLike[str]) -> str:
    """A path as text that can be saved, even if its bytes are not UTF-8."""
    return os.fsencode(path).decode(errors="replace")


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Replaces the file in one move, so a failure leaves what was there. A link to it stays a link."""
    data = content.encode(errors="replace") if isinstance(content, str) else content
    try:
        if Path(path).exists() and not Path(path).is_file():  # a device or a pipe is written to, not replaced
            Path(path).write_bytes(data)
            return
        target = Path(os.path.realpath(path))
        partial = target.with_name(f".{target.name[-50:]}.{os.getpid()}-{threading.get_ident()}.partial")
        try:
            partial.write_bytes(data)
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise DryfitError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


def check_new_folder(path: str | os.PathLike[str], flag: str) -> None:
    if Path(path).exists() and (not Path(path).is_dir() or any(Path(path).iterdir())):
        raise DryfitError(f"{flag} needs a new or empty folder, and {path} is not one. Name another.")


@contextmanager
def new_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A hidden neighbour to write in, which takes the folder's name in one move if all goes well."""
    folder = Path(path).resolve()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}.partial-", dir=folder.parent) as scratch:
            partial = Path(scratch, "new")
            partial.mkdir()
            yield partial
            if folder.is_dir():
                shutil.copymode(folder, partial)
            partial.replace(folder)
    except OSError as error:
        raise DryfitError(f"Cannot write {folder}: {error.strerror}. Choose another place.") from error


def csv_text(records: list[dict[str, Any]]) -> str:
    columns = list({name: None for record in records for name in record})
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(record.get(name)) for name in columns] for record in records)
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return json.dumps(value)
    # A spreadsheet would run a name that starts like a formula.
    return (
        f"'{value}"
        if isinstance(value, str) and value.lstrip(" \n").startswith(("=", "+", "-", "@", "\t", "\r"))
        else value
    )
