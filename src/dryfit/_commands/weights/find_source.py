"""Finds the config and the safetensors that MODEL stands for in the `weights` commands."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dryfit._base.errors import ModelError
from dryfit._models.adapter_base import unmerged_adapter
from dryfit._models.architectures import builtin_models
from dryfit._models.find_model import find_model, misplaced_revision
from dryfit._models.hub import fetch_weights
from dryfit._models.sentence_folder import transformer_in

if TYPE_CHECKING:
    from dryfit._commands.weights.source import SourceModel

Place = str | os.PathLike[str]


def local_path(place: Place) -> Path:
    return Path(os.path.expanduser(place))  # noqa: PTH111  (Path.expanduser raises for an unknown user)


def find_config(model: Place, revision: str | None = None) -> Mapping[str, Any]:
    spec = transformer_in(find_model(model, revision))
    if spec.kind != "config":
        raise ModelError(
            f"{spec.name} is no transformers model. Give a Hugging Face id, or a folder with a config.json in it."
        )
    if spec.adapter:
        raise unmerged_adapter(spec.name, "a weight cache")
    return spec.content  # type: ignore[no-any-return]


def find_source(model: Place, revision: str | None = None, *, keep_names: bool) -> "SourceModel":
    """Open the model's checkpoint. The config is checked first, so an unsupported model downloads no weights."""
    from dryfit._commands.weights.source import check_packable, open_source

    name, builtin = str(model), builtin_models().get(model.lower()) if isinstance(model, str) else None
    path = local_path(name)
    if builtin or not os.path.exists(path):  # noqa: PTH110  (Path.exists raises for a very long name)
        check_packable(name, find_config(model, revision), keep_names=keep_names)
        path = fetch_weights(builtin["source"] if builtin else name, revision)
    elif revision is not None:
        raise misplaced_revision(name)
    if path.is_dir():
        place, config_path = path, path / "config.json"
    else:
        place, config_path = (path.parent, path) if path.suffix == ".json" else (path, path.with_name("config.json"))
    if not (keep_names or config_path.exists()):
        raise ModelError(f"{name} comes with no config.json. Add it, or use --keep-names for a plain cache.")
    config = find_config(config_path) if config_path.exists() else {}
    return open_source(name, place, config, keep_names=keep_names)
