"""Finds the files that a config names. Their paths start where the trainer is run, which dryfit cannot know."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dryfit._base.errors import DryfitError
from dryfit._base.text_file import read_text
from dryfit._tables.json_file import json_in
from dryfit._trainer_configs.config import TrainerConfig
from dryfit._trainer_configs.config_file import ConfigFile


def find_path(named: str, by: ConfigFile) -> Path | None:
    """Return the path from the working directory, or else from the config's folder or one above it."""
    return next((path for path in _candidates(named, by) if os.path.exists(path)), None)  # noqa: PTH110


def find_file(named: str, by: ConfigFile) -> Path | None:
    """Return a regular file, which may also lie beside the config under its bare name."""
    candidates = (*_candidates(named, by), by.path.parent / Path(named).name)
    return next((path for path in candidates if os.path.isfile(path)), None)  # noqa: PTH113


def local_data(config: TrainerConfig) -> Path | None:
    """Return the file or folder of the config's data, if it has one data set and that is here."""
    if config.main is None or len(config.data_sets) != 1:
        return None
    named = config.data_sets[0]
    if config.trainer == "llamafactory":
        return _listed_data(named, config.main)
    if "." not in named and "/" not in named:  # such as torchtitan's c4, which any folder might be called
        return next((path for path in _candidates(named, config.main)[:2] if os.path.isdir(path)), None)  # noqa: PTH112
    return find_path(named, config.main)


def named_files(config: TrainerConfig) -> tuple[Path, ...]:
    """Return the config's files, and those of its data sets that are here."""
    found = [find_path(name, config.main) for name in config.data_sets] if config.main else []
    return (*(file.path for file in config.files), *filter(None, [*found, local_data(config)]))


def _listed_data(name: str, main: ConfigFile) -> Path | None:
    """Return the file that LLaMA-Factory's dataset_info.json lists under this name."""
    index = find_path(f"{main.keys.get('dataset_dir') or 'data'}/dataset_info.json", main)
    if index is None or not index.is_file():
        return None
    listed: Any = None
    with suppress(DryfitError):  # the lengths are then unknown, and the result says so
        listed = json_in(index, read_text(index), as_config=dict)
    entry = listed.get(name) if isinstance(listed, Mapping) else None
    file_name = entry.get("file_name") if isinstance(entry, Mapping) else None
    return index.parent / file_name if isinstance(file_name, str) and os.path.exists(index.parent / file_name) else None  # noqa: PTH110


def _candidates(named: str, by: ConfigFile) -> list[Path]:
    path = Path(os.path.expanduser(named))  # noqa: PTH111  (Path.expanduser raises for an unknown user)
    return [folder / path for folder in _folders(by)]


def _folders(by: ConfigFile) -> Iterator[Path]:
    yield from (Path(), by.path.parent)
    yield from by.path.resolve().parent.parents
