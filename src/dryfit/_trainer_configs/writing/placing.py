"""Decides where a trainer's files go in a folder of their own, and makes them name each other there."""

import re
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from dryfit._trainer_configs.config_file import ConfigFile, Kind
from dryfit._trainer_configs.writing.edit import EditedKeys, Section

# LLaMA-Factory's launcher splits its arguments at spaces, and a leading dash would make a flag of a name.
_PLAIN_PATH = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)
_SUFFIXES = {"yaml": (".yaml", ".yml"), "json": (".json",), "toml": (".toml",)}


def place_files(keys: EditedKeys, files: Sequence[ConfigFile], taken: Collection[str]) -> dict[Kind, str]:
    """Return each file's path in the folder. It keeps the path by which it is named, or else its name, if it can."""
    places: dict[Kind, str] = {}
    for file in files:
        naming = _naming_key(keys, file.kind)
        stated = naming and naming.get("")
        usual = f"{'config' if file.kind == 'main' else file.kind}{_SUFFIXES[file.format][0]}"
        wishes = [stated.removeprefix("./")] if isinstance(stated, str) else []
        used = {PurePosixPath(path).parts[0].lower() for path in (*taken, *places.values())}
        places[file.kind] = place = next(
            path
            for path in (*wishes, file.path.name, usual, *(f"{number}-{usual}" for number in range(len(used) + 1)))
            if _PLAIN_PATH.fullmatch(path)
            and path.endswith(_SUFFIXES[file.format])
            and PurePosixPath(path).parts[0].lower() not in used
        )
        if naming is not None and [place] != wishes:
            naming.set("", place)
    return places


def _naming_key(keys: EditedKeys, kind: Kind) -> Section | None:
    """Return the key that holds a file's path. The launcher names the main file, and as a rule accelerate's."""
    main, plugin = Section(keys), Section(keys, "accelerate").within("deepspeed_config")
    if kind == "deepspeed" and "" in plugin and not main.get("deepspeed"):
        return plugin.within("deepspeed_config_file")
    if kind == "main" or (kind == "accelerate" and "accelerate_config" not in main):
        return None
    return main.within(kind if kind == "deepspeed" else f"{kind}_config")
