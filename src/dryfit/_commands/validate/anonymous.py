"""Removes what could identify a person or a machine from the text of a result."""

import getpass
import os
import re
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_REST_OF_PATH = r"[^\s'\"`,;()<>\[\]]*"
_PATTERNS = (
    ("path", r"(?<=['\"])(?:/|~|[A-Za-z]:\\)[^'\"]*(?=['\"])"),  # in quotes, and so perhaps with spaces
    ("path", rf"(?<![\w/])(?:\w+://|[A-Za-z]:\\|~\w*/|\.*/(?=[\w.])){_REST_OF_PATH}"),
    ("path", rf"[\w.-]+/[\w.-]+/{_REST_OF_PATH}"),
    ("address", r"[\w.+-]+@[\w.-]+|\b(?:\d{1,3}\.){3}\d{1,3}\b"),
    ("address", r"(?<![\w:])(?=[\da-f:]*\d)(?:[\da-f]{0,4}:){2,7}[\da-f]{1,4}\b"),
    ("id", r"\b(?:GPU-|MIG-)?[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}\b"),
)


def anonymous(text: str) -> str:
    """Return the text with paths, addresses, ids, the user's name and the host's name replaced by placeholders."""
    for folder in _known(lambda: str(Path.home()), os.getcwd, tempfile.gettempdir, lambda: sys.prefix):
        if len(folder) > 1:  # these are matched whole, since they may have spaces in them
            text = re.sub(rf"(?<![\w/]){re.escape(folder)}(?!\w){_REST_OF_PATH}", "<path>", text)
    for label, pattern in _PATTERNS:
        text = re.sub(pattern, f"<{label}>", text)
    names = {
        "host": _known(socket.gethostname, lambda: socket.gethostname().partition(".")[0]),
        "user": _known(getpass.getuser, lambda: Path.home().name),
    }
    for label, spellings in names.items():
        for name in spellings:
            text = re.sub(rf"(?<![^\W_]|<){re.escape(name)}(?![^\W_]|>)", f"<{label}>", text, flags=re.IGNORECASE)
    return text


def _known(*lookups: Callable[[], str]) -> list[str]:
    """Return the answers of the look-ups that have one, the longest first."""
    answers = set()
    for lookup in lookups:
        with suppress(OSError, KeyError, RuntimeError):  # a container's user may have no name and no home
            answers.add(lookup())
    return sorted(filter(None, answers), key=len, reverse=True)
