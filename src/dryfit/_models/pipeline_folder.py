"""Reads the components that a diffusers pipeline's model_index.json lists, with the config of each."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dryfit._base.errors import ModelError
from dryfit._models.headers import WEIGHTS_FILE, Headers, read_headers
from dryfit._models.repository import Repository

INDEX_FILES = ("model_index.json", "modular_model_index.json")
MAX_COMPONENTS = 64

_DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"
# These hold no weights, whatever library they come from.
_WEIGHTLESS = ("tokenizer", "scheduler", "feature_extractor", "processor", "guider", "watermark")


@dataclass(frozen=True)
class Component:
    """One model, with the library that the files say its class is from."""

    library: str
    class_name: str
    config: Mapping[str, Any]
    headers: Headers = field(default_factory=Headers)
    # Of a model that is sized alone, and lies in a pipeline's folder:
    pipeline_name: str | None = None
    vae_config: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class PipelineFiles:
    class_name: str
    components: Mapping[str, Component]


def is_diffusers_config(settings: Mapping[str, Any]) -> bool:
    return "_class_name" in settings and not isinstance(settings.get("model_type"), str)


def read_model(repository: Repository, model: Component) -> Component:
    """Add a single model's headers, and the files around it that say how large its inputs are."""
    model = replace(model, headers=read_headers(repository, _DIFFUSERS_WEIGHTS))
    if isinstance(repository.place, Path):
        around = Repository(repository.place.absolute().parent)
        if (index := around.settings(INDEX_FILES[0])) and repository.place.absolute().name in index:
            vae_config = around.settings("vae/config.json")
            return replace(model, pipeline_name=str(index.get("_class_name")), vae_config=vae_config)
    return model


def read_pipeline(repository: Repository, index_file: str) -> PipelineFiles:
    index, label = repository.settings(index_file) or {}, repository.label(index_file)
    class_name = index.get("_class_name")
    if not isinstance(class_name, str):
        raise ModelError(
            f"{label} gives the pipeline as {class_name!r}, not as a class of diffusers, and dryfit runs no code from "
            "a repository. Pass the denoiser's folder, or build the model in file.py:factory."
        )
    listed = {name: entry for name, entry in index.items() if _names_a_model(name, entry)}
    if len(listed) > MAX_COMPONENTS:
        raise ModelError(f"{label} lists {len(listed):,} models, over the limit of {MAX_COMPONENTS}. Correct it.")
    return PipelineFiles(class_name, {name: _component(repository, name, *entry[:2]) for name, entry in listed.items()})


def _names_a_model(name: str, entry: Any) -> bool:
    is_class = isinstance(entry, list) and len(entry) > 1 and all(isinstance(part, str) for part in entry[:2])
    return is_class and not name.startswith("_") and not any(word in name for word in _WEIGHTLESS)


def _component(repository: Repository, name: str, library: str, class_name: str) -> Component:
    config, folder = repository.settings(f"{name}/config.json"), f"{name}/"
    if config is None:  # the first pipelines kept their one model at the top
        config, folder = repository.settings("config.json"), ""
        if config is None or config.get("_class_name") != class_name:
            raise ModelError(
                f"{repository.label(f'{name}/config.json')} is missing, and the pipeline lists {name} "
                f"({library}.{class_name}). Fetch it, or pass the denoiser's folder to size that alone."
            )
    weights = _DIFFUSERS_WEIGHTS if is_diffusers_config(config) else WEIGHTS_FILE
    return Component(library, class_name, config, read_headers(repository, folder + weights))
