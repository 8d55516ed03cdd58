"""The usual file commands in Python, so that they act on the scratch layer and the script finds their results."""

import os
import shutil
from pathlib import Path

_KNOWN_FLAGS = {"cp": "rRafpv", "ln": "sfnv", "mkdir": "pv", "mv": "fv", "rm": "rRfv", "rmdir": "v", "touch": ""}
_LONG_FLAGS = {"--recursive": "-r", "--force": "-f", "--parents": "-p", "--symbolic": "-s", "--verbose": "-v"}


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _act_on(program: str, flags: set[str], path: str) -> None:
    if program == "mkdir":
        Path(path).mkdir(parents="p" in flags, exist_ok="p" in flags)
    elif program == "touch":
        Path(path).touch()
    elif program == "rmdir":
        os.rmdir(path)
    elif _is_folder(path) and flags & {"r", "R"}:
        shutil.rmtree(path)
    elif os.path.lexists(path) or "f" not in flags:
        os.unlink(path)


def _transfer(program: str, flags: set[str], source: str, target: str) -> None:
    if _is_folder(target) if "n" in flags else os.path.isdir(target):
        target = os.path.join(target, os.path.basename(source.rstrip("/")))
    if program == "mv":
        os.replace(source, target)
    elif program == "ln":
        if "f" in flags and os.path.lexists(target):
            os.unlink(target)
        (os.symlink if "s" in flags else os.link)(source, target)
    elif os.path.isdir(source) and flags & {"r", "R", "a"}:
        shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
    else:
        shutil.copy(source, target)


def act_out(program: str, words: list[str]) -> int | None:
    """Return the command's status, or None if it has a flag or a form that is not known here."""
    words = [_LONG_FLAGS.get(word, word) for word in words]
    flags = {flag for word in words if word.startswith("-") for flag in word[1:]}
    paths = [word for word in words if not word.startswith("-")]
    has_target = program in ("cp", "ln", "mv")
    if not flags <= set(_KNOWN_FLAGS[program]) or (has_target and len(paths) < 2):
        return None
    status = 0
    for path in paths[:-1] if has_target else paths:
        try:
            if has_target:
                _transfer(program, flags, path, paths[-1])
            else:
                _act_on(program, flags, path)
        except OSError as error:
            os.write(2, os.fsencode(f"{program}: {error}\n"))
            status = 1
    return status
