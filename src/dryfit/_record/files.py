"""Writing output files."""

import os
from pathlib import Path

from dryfit._record.errors import DryfitError


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Replaces the file in one move, so a failure leaves what was there."""
    target = Path(path)
    partial = target.parent / f".{target.name}.{os.getpid()}.partial"
    try:
        try:
            partial.write_bytes(content.encode() if isinstance(content, str) else content)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise DryfitError(f"Cannot write {target}: {error.strerror}. Choose another path.") from error
