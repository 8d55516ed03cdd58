"""Classifies the MODEL argument as a built-in name, a file, a library's model, a factory or a Hub id."""

import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from dryfit._base.errors import DryfitError, ModelError
from dryfit._base.files import name_of
from dryfit._base.text_file import read_text
from dryfit._ir import trace_file
from dryfit._ir.trace import Trace
from dryfit._ir.trace_file import parse_trace
from dryfit._models.adapter_base import ADAPTER_CONFIG, find_base
from dryfit._models.architectures import builtin_models, torchtitan_config
from dryfit._models.headers import WEIGHTS_FILE, read_headers
from dryfit._models.info_file import looks_like_parts_info, parse_parts_info
from dryfit._models.model_spec import Adapter, ModelSpec
from dryfit._models.pipeline_folder import INDEX_FILES, Component, is_diffusers_config, read_model, read_pipeline
from dryfit._models.quantization_files import with_side_quantization
from dryfit._models.repository import Repository, parse_settings
from dryfit._models.sentence_folder import MODULES_FILE, read_modules
from dryfit._results.result_file import saved_format

# Files beside a config.json that change what transformers builds or runs.
_SIDE_FILES = ("generation_config.json", "preprocessor_config.json", "processor_config.json")
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_SUFFIXES = (".json", ".trace", ".py", ".pt", ".pth", ".bin", ".safetensors", ".onnx", ".gguf")
_TRAINER_SUFFIXES = (".yaml", ".yml", ".toml")
# The config of a trainer, accelerate or DeepSpeed has at least one of these, and none of a model's.
_TRAINER_KEYS = {
    *("base_model", "model_name_or_path", "output_dir", "per_device_train_batch_size", "training"),
    *("zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu", "distributed_type"),
}
_MODEL_KEYS = {"architectures", "architecture", "hidden_size", "transformers_version", "_class_name"}
_YAML_OR_TOML = re.compile(r"^((base_model|model_name_or_path|distributed_type) *:|\[(model|training)\])", re.MULTILINE)


def find_model(model: object, revision: str | None = None) -> ModelSpec:
    """Return what MODEL stands for. Only a Hugging Face id, or a trace that was made of one, can have a revision."""
    spec = _classified(model, revision)
    commit = (spec.adapter.headers if spec.adapter else spec).commit
    if revision is not None and not commit and spec.kind not in ("trace", "trainer"):
        raise misplaced_revision(spec.name)
    return spec


def find_pretrained(place: str | Path, revision: str | None) -> ModelSpec:
    """Return the model at a path or a Hub id, as from_pretrained takes them, or else under a built-in name."""
    if isinstance(place, str) and not _HUB_ID.fullmatch(place):
        raise ModelError("there is no such folder with a config.json.")
    spec = _classified(place, revision)
    if spec.kind in ("trace", "parts", "trainer"):
        raise ModelError("it is no model.")
    return spec


def misplaced_revision(name: str) -> ModelError:
    builtin = builtin_models().get(name.lower(), {})
    instead = f", or name {builtin['source']}" if "config" in builtin else ""
    return ModelError(f"--revision is for a Hugging Face id, and {name} is not one. Drop it{instead}.")


def _classified(model: object, revision: str | None) -> ModelSpec:
    if isinstance(model, ModelSpec):
        return model
    if isinstance(model, Trace):
        return ModelSpec(model.workload.model, "trace", model)
    if not isinstance(model, str | os.PathLike):
        return ModelSpec(type(model).__name__, "module", model)
    name = os.fspath(model)
    # A folder named after a built-in model is often only a run's output, so the name wins; ./gpt2 is the folder.
    if isinstance(model, str) and name.lower() in builtin_models():
        entry = builtin_models()[name.lower()]
        return (
            ModelSpec(name, "config", entry["config"], entry["source"])
            if "config" in entry
            else ModelSpec(name, "uniskip")
        )
    path = Path(os.path.expanduser(name))  # noqa: PTH111  (Path.expanduser raises for an unknown user)
    if name and os.path.exists(path):  # noqa: PTH110  (Path.exists raises for a very long name)
        if path.is_dir() or path.name == ADAPTER_CONFIG:
            return _whole(name_of(name), Repository(path if path.is_dir() else path.parent))
        if path.name in (MODULES_FILE, *INDEX_FILES):
            return _whole(name_of(name), Repository(path.parent))
        if path.name == "config.json":
            return _from_repository(name_of(name), Repository(path.parent))
        return _from_file(name_of(name), path)
    library, _, rest = name.partition(":")
    if library == "timm":
        return ModelSpec(name, "timm", rest)
    if library == "torchvision":
        return ModelSpec(name, "torchvision", rest)
    if library == "torchtitan":
        return ModelSpec(name, "config", torchtitan_config(rest))
    if rest:
        return ModelSpec(name, "factory", name)
    if isinstance(model, str) and _HUB_ID.fullmatch(name) and not name.endswith(_FILE_SUFFIXES + _TRAINER_SUFFIXES):
        return _whole(name, Repository(name, revision, builtin_models()))
    raise ModelError(f"There is no file or folder {name!r}. Check the path, or see `dryfit models` for other forms.")


def _whole(name: str, repository: Repository) -> ModelSpec:
    """Return all that a repository holds: a pipeline, a sentence-transformers model, or else a single model."""
    has_config = repository.path("config.json") is not None
    # To spare the Hub a request, a transformers config is taken to mean that there is no pipeline.
    may_be_pipeline = not (has_config and isinstance(repository.place, str) and _is_of_transformers(repository))
    if may_be_pipeline and (index := next((file for file in INDEX_FILES if repository.path(file)), None)):
        spec = ModelSpec(name, "diffusers", read_pipeline(repository, index))
    elif repository.path(MODULES_FILE):
        spec = ModelSpec(name, "sentence", read_modules(repository, partial(_with_any_adapter, name, repository)))
    else:
        return _with_any_adapter(name, repository)
    return replace(spec, commit=repository.commit, side_files=repository.parsed, warnings=(*repository.warnings(),))


def _is_of_transformers(repository: Repository) -> bool:
    return "model_type" in (repository.settings("config.json") or {})


def _with_any_adapter(name: str, repository: Repository) -> ModelSpec:
    """Return the repository's model, or its adapter's base with that adapter."""
    repository.path("config.json")  # the likeliest file fixes the commit, after which a failed request is no error
    settings = repository.settings(ADAPTER_CONFIG)
    if settings is None:
        return _from_repository(name, repository)
    base = find_base(repository, _base_model)
    adapter = Adapter(repository.label(ADAPTER_CONFIG), settings, read_headers(repository, "adapter_model.safetensors"))
    return replace(base, name=name, adapter=adapter, warnings=(*base.warnings, *repository.warnings()))


def _base_model(place: str | Path, revision: str | None) -> ModelSpec:
    """Return an adapter's base. A built-in model stands in for its source when the Hub does not serve that."""
    if isinstance(place, Path):
        return _from_repository(str(place), Repository(place))
    if not _HUB_ID.fullmatch(place):
        raise ModelError("There is no such folder with a config.json. Correct the path, or give a Hugging Face id.")
    try:
        return _from_repository(place, Repository(place, revision))
    except DryfitError:
        for name, entry in builtin_models().items():
            source = entry.get("source", "").lower()
            if "config" in entry and place.lower() in (source, source.rpartition("/")[2]):
                note = f"Revision {revision} of {place} could not be had, so the built-in {name} stands in for it"
                return replace(_classified(name, None), warnings=() if revision in (None, "main") else (note,))
        raise


def _from_repository(name: str, repository: Repository) -> ModelSpec:
    """Return the model in a folder or on the Hub, with every file that was read to recognise it."""
    spec, place = _recognised(name, repository), repository.place
    if isinstance(place, Path):
        checkpoint = str(place.resolve()) if any(place.glob("*.safetensors")) else None
    else:
        checkpoint = place
    return replace(
        spec,
        checkpoint=spec.checkpoint or checkpoint,
        folder=str(place.resolve()) if isinstance(place, Path) else None,
        commit=repository.commit,
        side_files=repository.parsed,
        warnings=(*spec.warnings, *repository.warnings()),
    )


def _recognised(name: str, repository: Repository) -> ModelSpec:
    """Tell the kind of model by the files that the repository has."""
    if (config := repository.path("config.json")) is not None:
        spec = _from_file(name, config)
        if spec.kind == "trainer" and isinstance(repository.place, str):  # the paths in it would be taken as local
            raise ModelError(f"{name} has a trainer's settings as its config.json. Name the model itself.")
        if spec.kind == "diffusers":
            return replace(spec, content=read_model(repository, spec.content))
        if spec.kind == "config":
            for side_file in _SIDE_FILES:
                repository.settings(side_file)
            spec = replace(spec, content=with_side_quantization(spec.content, repository))
            named = spec.content.get("transformers_weights")
            spec = replace(spec, headers=read_headers(repository, named if isinstance(named, str) else WEIGHTS_FILE))
        return spec
    raise ModelError(f"{name} has no config.json. Check the name, or build the model in file.py:factory.")


def _from_file(name: str, path: Path) -> ModelSpec:
    if path.suffix == ".py":
        raise ModelError(f"Name the function that builds the model: {name}:FUNCTION.")
    text = read_text(path)
    if path.suffix.lower() in _TRAINER_SUFFIXES or (path.suffix != ".json" and _YAML_OR_TOML.search(text)):
        return ModelSpec(name, "trainer", (path, text))
    if saved_format(text) == trace_file.FORMAT:
        return ModelSpec(name, "trace", parse_trace(path, text))
    if looks_like_parts_info(text):
        return ModelSpec(name, "parts", parse_parts_info(path, text))
    content = parse_settings(path, text) if "{" in text else None
    if not isinstance(content, dict):
        raise ModelError(f"{path} holds no JSON object. Pass a config.json, a saved trace or file.py:factory.")
    if str(content.get("format")).startswith("dryfit-"):
        raise ModelError(f"{path} is a result, not a model. `dryfit show` reads it.")
    has_type = "model_type" in content and not content.keys() & {"base_model", "model_name_or_path"}  # as axolotl's may
    if content.keys() & _TRAINER_KEYS and not (has_type or content.keys() & _MODEL_KEYS):
        return ModelSpec(name, "trainer", (path, text))
    if "model_type" not in content and "pretrained_cfg" in content and "architecture" in content:
        return ModelSpec(name, "timm", content["architecture"])
    if is_diffusers_config(content):
        return ModelSpec(name, "diffusers", Component("diffusers", content["_class_name"], content))
    return ModelSpec(name, "config", content)
