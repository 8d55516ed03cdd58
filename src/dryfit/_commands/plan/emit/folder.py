"""Puts a job's files into its folder, all at once."""

import shlex
from collections.abc import Mapping
from pathlib import Path

from dryfit._base.folders import staged_folder


def write_folder(target: Path, texts: Mapping[str, str], links: Mapping[str, Path] | None = None) -> None:
    """`links` are made to files of the user's, so that a config's relative paths hold in the folder too."""
    with staged_folder(target) as folder:
        for name, text in texts.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8", newline="\n")
            if name.endswith(".sh"):
                (folder / name).chmod(0o755)
        for name, source in (links or {}).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(source)


def in_folder(folder: Path, command: str) -> str:
    """Return a command line that runs the command in the folder."""
    return f"cd {shlex.quote(f'./{folder}' if str(folder).startswith('-') else str(folder))} && {command}"
