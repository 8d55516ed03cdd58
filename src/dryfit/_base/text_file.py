"""Reads a user's file as text, and refuses one that is binary, empty or too large."""

import json
import os
from pathlib import Path

from dryfit._base.errors import DryfitError

MAX_FILE_BYTES = 64 * 2**20
MAX_SAVED_BYTES = 2**30  # of a trace or a result
_HEAD_BYTES = 4096
_LFS_SIGNATURE = b"version https://git-lfs"

FilePath = str | os.PathLike[str]


def read_text(path: FilePath) -> str:
    """Return the file's text with Unix line ends. It is read once from the start, so it may be a pipe."""
    try:
        with Path(path).open("rb") as file:
            head = file.read(_HEAD_BYTES)
            limit = MAX_SAVED_BYTES if b'"dryfit-' in head else MAX_FILE_BYTES
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe or a device, which may never end
            content = b"" if size > limit else head + file.read(size or limit)
    except (OSError, ValueError) as error:
        raise DryfitError(f"Cannot read {path}: {getattr(error, 'strerror', error)}. Check the path.") from error
    if max(size, len(content)) > limit:
        raise DryfitError(f"{path} is over the limit of {limit // 2**20:,} MiB. Check the path, or give a part of it.")
    if content.startswith(_LFS_SIGNATURE):
        raise lfs_pointer_error(path)
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise DryfitError(f"{path} is binary, or text in an old encoding. Save it as text in UTF-8.") from error
    if "\0" in text:
        raise DryfitError(f"{path} is binary, or has been overwritten with zeros. Give a text file in UTF-8.")
    if not text or text.isspace():
        raise DryfitError(f"{path} is empty. Check the path, or save it again.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_LFS_SIGNATURE)) == _LFS_SIGNATURE


def lfs_pointer_error(path: FilePath) -> DryfitError:
    return DryfitError(f"{path} is a Git LFS pointer. Fetch its data with `git lfs pull`.")


def refuse_lfs_pointer(path: Path) -> None:
    if is_lfs_pointer(path):
        raise lfs_pointer_error(path)
