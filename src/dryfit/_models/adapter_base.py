"""Finds the base model that a peft adapter names."""

import os
from collections.abc import Callable
from pathlib import Path

from dryfit._base.errors import DryfitError, ModelError
from dryfit._models.model_spec import ModelSpec
from dryfit._models.repository import Repository

ADAPTER_CONFIG = "adapter_config.json"
_BASE_KEY = "base_model_name_or_path"


def find_base(adapter: Repository, find: Callable[[str | Path, str | None], ModelSpec]) -> ModelSpec:
    """Return the adapter's base. `find` takes a folder, or a name with its revision."""
    label, settings = adapter.label(ADAPTER_CONFIG), adapter.settings(ADAPTER_CONFIG) or {}
    named, revision = settings.get(_BASE_KEY), settings.get("revision")
    if not isinstance(settings.get("peft_type"), str):
        raise ModelError(f"{label} has no peft_type, so peft did not save it. Build the model in file.py:factory.")
    if isinstance(adapter.place, Path) and adapter.path("config.json"):
        named = str(adapter.place.resolve())  # transformers takes a whole model beside the adapter as its base
    if not named or not isinstance(named, str):
        raise ModelError(f"{label} names no base model. Set its {_BASE_KEY} to a folder or a Hugging Face id.")
    try:
        base = find(_folder(adapter, named) or named, revision if isinstance(revision, str) else None)
    except DryfitError as error:
        raise ModelError(f"{label} has the {_BASE_KEY} {named!r}, which cannot be used. {error}") from error
    if base.kind != "config":
        raise ModelError(f"{label} names {named!r}, which is no transformers model. Use file.py:factory.")
    return base


def unmerged_adapter(name: str, purpose: str) -> ModelError:
    return ModelError(f"{name} is a peft adapter, and {purpose} needs whole weights. Save merge_and_unload()'s result.")


def _folder(adapter: Repository, named: str) -> Path | None:
    """Return the folder that the name stands for. peft saves a relative one as it was typed, in some other folder."""
    if not isinstance(adapter.place, Path):
        return None
    here = adapter.place.resolve()
    candidates = (start / os.path.expanduser(named) for start in (Path(), here, *here.parents))  # noqa: PTH111
    return next((path for path in candidates if os.path.isfile(path / "config.json")), None)  # noqa: PTH113
