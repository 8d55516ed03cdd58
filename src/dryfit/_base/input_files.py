"""Finds the files that a command reads, so that no output replaces one."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from dryfit._base.errors import DryfitError
from dryfit._base.text_file import FilePath, read_text

# Loaders look for these names, so even a new file under one would change the checkpoint or the cache.
_CHECKPOINT_NAME = re.compile(
    r"((generation|tokenizer|(pre)?processor|adapter)_)?config\.json|tokenizer\.(json|model)|vocab\.(json|txt)"
    r"|merges\.txt|added_tokens\.json|special_tokens_map\.json|chat_template\.(jinja|json)|.+\.(safetensors|index\.json)"
)
_MANIFEST_NAME = re.compile(r"(tensor|ndarray)-cache(-b16)?\.json")
_CACHE_NAME = re.compile(r"params_shard_\d+\.bin|mlc-chat-config\.json|dryfit-origin\.json")
_COMPANION_NAME = re.compile(
    r"readme\.md|licen[sc]e(\.\w+)?|(info|params|modules|\w+_config)\.json|\.gitattributes|.+\.(model|tiktoken|wasm|so)"
)
# A factory may import or load any of these, wherever they lie.
_CODE_OR_WEIGHTS = re.compile(r".+\.(py|safetensors|bin|pt|pth|pt2|ckpt|gguf|onnx|npz|npy|h5|msgpack)")
_FILE_LIST_NAME = re.compile(r"(mlc-chat-)?config\.json|.+\.index\.json|" + _MANIFEST_NAME.pattern)
_HUB_BLOB = re.compile(r".*/models--[^/]+/(blobs|refs)/.+")
_OWN_RESULT = re.compile(r'\{\s*"format":\s*"dryfit-(?!origin)')
_JSON_STRING = r'"(?:[^"\\\n]|\\.){1,4096}"'
_HEAD_BYTES = 2**16


def refuse_input_as_output(output: FilePath, inputs: Iterable[object]) -> None:
    """Raise if writing `output` would change one of the `inputs`, or a checkpoint or cache that one stands for.

    `inputs` are a command's arguments as given. Lists are searched, and what names no file is passed over.
    """
    target = Path(os.path.realpath(output))
    places = list(_places(inputs))
    if _identity(target) in _identities(places):
        raise DryfitError(f"{output} is an input, which writing there would destroy. Choose another name.")
    is_own_result = _OWN_RESULT.match(_head(target)) is not None
    for folder in _model_folders(places):
        is_reserved = _identity(target.parent) == _identity(folder) and _is_reserved(target)
        is_member = target.is_file() and _identity(target) in _identities(_members(folder, places))
        if (is_reserved or is_member) and not is_own_result:
            raise DryfitError(f"{output} belongs to {folder}, which is an input. Choose another name.")
    if places and _identity(target) and not is_own_result and _is_model_data(Path(output), target):
        raise DryfitError(f"{output} holds a model's code or data, and may be an input. Choose another name.")


def refuse_folder_with_inputs(folder: Path, inputs: Iterable[object]) -> None:
    """Raise if replacing `folder` would remove a file that the `inputs` consist of."""
    places = list(_places(inputs))
    read = _identities(places).union(*(_identities(_members(each, places)) for each in _model_folders(places)))
    if held := next((path for path in _listing(folder) if _identity(path) in read), None):
        raise DryfitError(f"{held} is an input, which would be lost. Choose a new or empty folder.")


def _places(inputs: Iterable[object]) -> Iterator[Path]:
    """Yield every path that the arguments may refer to."""
    for given in inputs:
        if isinstance(given, list | tuple):
            yield from _places(given)
        elif isinstance(given, str | os.PathLike):
            name = os.fsdecode(given)
            path = Path(os.path.expanduser(name))  # noqa: PTH111  (Path.expanduser raises for an unknown user)
            yield from (Path(name), path)
            if ".py:" in name:
                yield Path(name.rpartition(":")[0])
            if hardware := re.search(rf'"hardware"\s*:\s*({_JSON_STRING})', _head(path)):  # of a saved trace
                yield from map(Path, _decoded([hardware[1]]))


def _model_folders(places: list[Path]) -> Iterator[Path]:
    """Yield the folders that were given, and those of given files that are part of a checkpoint or cache."""
    for place in dict.fromkeys(places):
        if os.path.isdir(place):  # noqa: PTH112  (Path.is_dir raises for a very long name)
            yield place
        elif _identity(place) and (_is_reserved(place) or _lies_beside_weights(place)):
            yield place.parent


def _is_reserved(path: Path) -> bool:
    """Return whether a model or cache loader would open this file.

    A manifest beside a config and no shards was only planned, and is not reserved.
    """
    name = path.name.lower()
    if _MANIFEST_NAME.fullmatch(name):
        neighbours = [each.name for each in _listing(path.parent)]
        return "config.json" not in neighbours or any(map(_CACHE_NAME.fullmatch, neighbours))
    return bool(_CHECKPOINT_NAME.fullmatch(name) or _CACHE_NAME.fullmatch(name))


def _lies_beside_weights(path: Path) -> bool:
    """Return whether this is a JSON file next to weights, since a config or manifest may have any name."""
    names = (each.name for each in _listing(path.parent))
    return path.suffix == ".json" and any(name.endswith(".safetensors") or "params_shard" in name for name in names)


def _members(folder: Path, given: list[Path]) -> Iterator[Path]:
    """Yield the files of a checkpoint or cache: those with the usual names, and those that its own lists name."""
    for path in _listing(folder):
        name = path.name.lower()
        if _is_reserved(path) or _COMPANION_NAME.fullmatch(name) or _CODE_OR_WEIGHTS.fullmatch(name):
            yield path
        if path.is_file() and (_FILE_LIST_NAME.fullmatch(name) or path in given):
            with suppress(DryfitError):  # the command itself reports a file that cannot be read
                strings = set(re.findall(_JSON_STRING, read_text(path)))
                yield from (folder / string for string in _decoded(strings))


def _is_model_data(path: Path, resolved: Path) -> bool:
    """Return whether the file is code, weights or in the Hub's cache.

    A factory or a Hugging Face id may read such a file without naming it on the command line.
    """
    is_in_hub_cache = _HUB_BLOB.fullmatch(resolved.as_posix()) is not None
    return is_in_hub_cache or any(_CODE_OR_WEIGHTS.fullmatch(each.name.lower()) for each in (path, resolved))


def _decoded(json_strings: Iterable[str]) -> Iterator[str]:
    for string in json_strings:
        with suppress(ValueError):
            yield json.loads(string)


def _identity(path: Path) -> tuple[int, int] | None:
    """Return a file's device and inode, which all links to it share, or None if it does not exist."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _identities(paths: Iterable[Path]) -> set[tuple[int, int]]:
    return {identity for path in paths if (identity := _identity(path))}


def _listing(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _head(path: Path) -> str:
    """Return the start of a regular file. A pipe is left unread, since the command needs all of it."""
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(_HEAD_BYTES).decode(errors="replace")
    return ""
