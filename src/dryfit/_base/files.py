"""Writes a file so that it appears whole or not at all."""

import os
import shutil
from pathlib import Path

from dryfit._base.errors import DryfitError
from dryfit._base.folders import clear_up_beside
from dryfit._base.partials import partial_path
from dryfit._base.text_file import FilePath


def name_of(path: FilePath) -> str:
    """Return a path as text that can be saved, even if its bytes are not UTF-8."""
    return os.fsencode(path).decode(errors="replace")


def write_atomically(path: FilePath, content: str | bytes, *, clears_folder: bool = True) -> None:
    """Replace the file in one move, so that a failure leaves what was there. A link to it stays a link.

    With `clears_folder`, it also removes the partial files that killed runs left in the same folder.
    """
    data = content.encode(errors="replace") if isinstance(content, str) else content
    try:
        if Path(path).exists() and not Path(path).is_file():  # a device or a pipe is written to, not replaced
            Path(path).write_bytes(data)
            return
        target = Path(os.path.realpath(path))
        if clears_folder:
            clear_up_beside(target)
        with partial_path(target) as partial:
            partial.write_bytes(data)
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
    except OSError as error:
        raise DryfitError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error
