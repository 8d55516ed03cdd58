"""Finds and checks the weights and the tokenizer that the job starts from."""

import os
import re
from dataclasses import replace
from pathlib import Path

from dryfit._base.errors import DryfitError, ModelError, WorkloadError
from dryfit._base.text_file import FilePath
from dryfit._models.find_model import find_model
from dryfit._models.model_spec import ModelSpec
from dryfit._models.sentence_folder import transformer_in

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_SIZE_SETTING = re.compile(r"model_type|tie_word_embeddings|(n|num|d)_\w+|\w+_(size|dim)")
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")


def is_local(source: str | None) -> bool:
    """Return whether a checked source is a path. Paths are made absolute, and no Hub id is."""
    return source is not None and Path(source).is_absolute()


def with_checkpoint(spec: ModelSpec, given: FilePath | None) -> ModelSpec:
    """Return the spec with the weights that --checkpoint names, which must be of the model that was planned."""
    if given is None:
        return spec
    if given == "none":
        return replace(spec, checkpoint=None, commit=None)
    other = transformer_in(find_model(given))
    if other.kind != "config" or other.checkpoint is None or other.adapter:
        raise ModelError(f"--checkpoint needs a config.json and safetensors, and {given} lacks them. Name another.")
    for name, value in spec.content.items():
        if _SIZE_SETTING.fullmatch(name) and value is not None and other.content.get(name) not in (None, value):
            raise WorkloadError(
                f"{given} has {name}={other.content[name]}, and the plan is for {value}. Plan for {given} itself."
            )
    return replace(spec, checkpoint=other.checkpoint, commit=other.commit, headers=other.headers)


def find_tokenizer(given: FilePath | None, *checkpoints: str | None) -> str | None:
    """Return the tokenizer that was named, or else the first of the checkpoints that has one."""
    if given is None:
        return next((name for name in checkpoints if name and (not is_local(name) or _has_tokenizer(name))), None)
    name = os.path.expanduser(given)  # noqa: PTH111  (Path.expanduser raises for an unknown user)
    if _has_tokenizer(name):
        return str(Path(name).resolve())
    if isinstance(given, str) and _HUB_ID.fullmatch(name) and not os.path.exists(name):  # noqa: PTH110
        return name
    raise DryfitError(f"--tokenizer finds no tokenizer in {given}. Give a folder with tokenizer.json, or a Hub id.")


def _has_tokenizer(folder: str) -> bool:
    return any(os.path.isfile(Path(folder, name)) for name in _VOCABULARY_FILES)  # noqa: PTH113  (it never raises)
