"""Finds the local data and weights that a trainer's config names, which must be within the job's reach."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dryfit._trainer_configs.config import TrainerConfig
from dryfit._trainer_configs.config_file import ConfigFile
from dryfit._trainer_configs.named_paths import find_path

_INPUT_KEYS = frozenset(
    {"base_model", "base_model_config", "model_name_or_path", "config_name", "ref_model", "hf_assets_path"}
    | {"tokenizer_config", "tokenizer_name", "tokenizer_path", "chat_template_jinja", "chat_template_path"}
    | {"lora_model_dir", "adapter_name_or_path", "resume_from_checkpoint", "initial_load_path"}
    | {
        "path",
        "data_files",
        "dataset_name",
        "dataset_dir",
        "dataset_path",
        "media_dir",
        "train_file",
        "validation_file",
    }
)


class Inputs(NamedTuple):
    """Where each such file or folder is, by the path that the config has for it."""

    found: dict[str, Path]

    @property
    def lost(self) -> list[str]:
        """The relative paths that lead out of the job's folder."""
        return [name for name in self.found if name.startswith("..")]

    @property
    def links(self) -> dict[str, Path]:
        """Those that need a link in the job's folder."""
        return {name: path for name, path in self.found.items() if not name.startswith(("/", "~", ".."))}

    @property
    def uploads(self) -> dict[str, str]:
        """The sources by their places on a rented machine, where the config's paths then hold."""
        kept = (name for name in self.found if name not in self.lost)
        return {f"~/sky_workdir/{name}" if name in self.links else name: str(self.found[name]) for name in kept}


def local_inputs(config: TrainerConfig) -> Inputs:
    assert config.main is not None
    defaults = {"dataset_dir": "data"} if config.trainer == "llamafactory" else {}
    names = dict.fromkeys(os.path.normpath(name) for name in _named({**defaults, **config.main.keys}, False) if name)
    found = {name: path.resolve() for name in names if name != "." and (path := _found(name, config.main))}
    return Inputs({name: path for name, path in found.items() if found.keys().isdisjoint(map(str, Path(name).parents))})


def _found(name: str, main: ConfigFile) -> Path | None:
    """A bare word such as `data` may name some folder far above the config by chance, which must not be uploaded."""
    path = find_path(name, main)
    is_bare = "/" not in name and "." not in name
    return None if is_bare and path not in (Path(name), main.path.parent / name) else path


def _named(content: Any, is_input: bool) -> Iterator[str]:
    if isinstance(content, dict):
        yield from (name for key, own in content.items() for name in _named(own, key in _INPUT_KEYS))
    elif isinstance(content, list):
        yield from (name for own in content for name in _named(own, is_input))
    elif is_input and isinstance(content, str):
        yield content
