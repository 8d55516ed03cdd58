"""Opens MODEL and --config, with the files that they name, as a model and a trainer's config."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from dryfit._base.errors import ModelError, WorkloadError
from dryfit._models.model_spec import ModelSpec
from dryfit._trainer_configs.config import TrainerConfig, with_full_rows
from dryfit._trainer_configs.config_file import ConfigFile, Kind, parse_config, read_config
from dryfit._trainer_configs.keys import Keys, shown
from dryfit._trainer_configs.named_model import as_trained, named_model
from dryfit._trainer_configs.named_paths import find_file, find_path, local_data, named_files
from dryfit._trainer_configs.readers.accelerate import TRL_PRESETS
from dryfit._trainer_configs.readers.fsdp import named_file
from dryfit._trainer_configs.reading import understood
from dryfit._trainer_configs.schemas import likeliest_trainers, schema_of
from dryfit._workload.option import in_words
from dryfit._workload.workload import Trainer

_KIND_NAMES: dict[Kind, str] = {
    "main": "a trainer's main config",
    "accelerate": "an accelerate config",
    "deepspeed": "a DeepSpeed config",
    "fsdp": "a file of FSDP's settings",
}


def with_config(spec: ModelSpec, given: Mapping[str, Any]) -> tuple[ModelSpec, TrainerConfig]:
    """Return the model that is meant, and what its config files say. `given` holds validated flags."""
    files = _given_files(spec, given.get("config", ()))
    trainer, assumptions = _trainer(spec, files.get("main"), given)
    warnings = list(_add_named_files(files, given))
    config = understood(trainer, list(files.values()), given)
    spec = named_model(config, given.get("revision")) if spec.kind == "trainer" else spec
    spec, config = as_trained(spec, understood(trainer, config.files, given, checkpoint_dtype(spec)))
    config = replace(config, assumptions=(*assumptions, *config.assumptions), warnings=(*warnings, *config.warnings))
    config = replace(config, paths=named_files(config))
    return spec, _with_data(config, given) if config.main and spec.kind != "trace" else config


def has_pipeline(spec: ModelSpec) -> bool:
    """Return whether MODEL is a config that cuts its model into stages. Only torchtitan's can."""
    if spec.kind != "trainer" or likeliest_trainers(main := parse_config(*spec.content)) != ["torchtitan"]:
        return False
    return "microbatches" in understood("torchtitan", [main]).options


def _given_files(spec: ModelSpec, paths: tuple[str, ...]) -> dict[Kind, ConfigFile]:
    files: dict[Kind, ConfigFile] = {}
    if spec.kind == "trainer":
        main = parse_config(*spec.content)
        if main.kind != "main":
            raise ModelError(
                f"{main.label} is {_KIND_NAMES[main.kind]}, which names no model. "
                f"Pass a model or a trainer's config as MODEL, and add --config {main.label}."
            )
        files["main"] = main
    for file in (read_config(Path(os.path.expanduser(path))) for path in dict.fromkeys(paths)):  # noqa: PTH111
        if file.kind in files:
            raise WorkloadError(
                f"{files[file.kind].label} and {file.label} are each {_KIND_NAMES[file.kind]}. Keep one."
            )
        files[file.kind] = file
    return files


def _trainer(spec: ModelSpec, main: ConfigFile | None, given: Mapping[str, Any]) -> tuple[Trainer, list[str]]:
    """Return the trainer, with a note if the main file's keys would suit another as well."""
    if main is None:
        return given.get("trainer") or (spec.content.workload.trainer if spec.kind == "trace" else "plain"), []
    likeliest = likeliest_trainers(main)
    if chosen := given.get("trainer"):
        if likeliest in (["axolotl"], ["torchtitan"]) and chosen not in likeliest:  # no other has their keys
            raise WorkloadError(f"{main.label} is a config of {likeliest[0]}, not of {chosen}. Drop --trainer.")
        return chosen, []
    if not likeliest:
        raise ModelError(
            f"{main.label} has too few keys of axolotl, TRL, Trainer, LLaMA-Factory, torchtitan, accelerate or "
            "DeepSpeed to be a config of theirs. Check the path, or name its trainer with --trainer."
        )
    name, others = schema_of(likeliest[0]).name, in_words(likeliest[1:], "or")
    return likeliest[0], [f"{main.label} was read as {name}'s; its keys also suit --trainer {others}"] if others else []


def _add_named_files(files: dict[Kind, ConfigFile], given: Mapping[str, Any]) -> Iterator[str]:
    """Add the files that the others name, unless --config has replaced them. Yield a warning for any left out."""
    places: list[tuple[Kind, Kind, str]] = [
        ("main", "deepspeed", "deepspeed"),
        ("main", "fsdp", "fsdp_config"),
        ("main", "accelerate", "accelerate_config"),
        ("accelerate", "deepspeed", "deepspeed_config_file"),
    ]
    for by_kind, kind, name in places:
        if (by := files.get(by_kind)) is None or kind in files:
            continue
        keys = Keys(by.label, by.keys)
        named = named_file(keys.table("deepspeed_config") if by_kind == "accelerate" else keys, name)
        if not named or (kind == "accelerate" and named in TRL_PRESETS):
            continue
        if path := find_file(named, by):
            files[kind] = replace(read_config(path), kind=kind)
        elif "parallel" in given:
            yield f"{shown(named)} was not found, so --parallel {given['parallel']} runs with its usual settings"
        else:
            step = "Put it there" if kind == "fsdp" else "Give it with --config FILE"
            raise WorkloadError(
                f"{by.label} names {named!r} as its {name}, and that is neither in the working directory nor beside "
                f"the config. {step}, or say how the GPUs share the work with --parallel, such as --parallel zero3."
            )


def checkpoint_dtype(spec: ModelSpec) -> str | None:
    if spec.kind != "config":
        return None
    tables = [table for table in (spec.content, spec.content.get("text_config")) if isinstance(table, Mapping)]
    stated = (table.get(name) for table in tables for name in ("dtype", "torch_dtype"))
    return next((dtype for dtype in stated if isinstance(dtype, str)), "float32")


def _with_data(config: TrainerConfig, given: Mapping[str, Any]) -> TrainerConfig:
    """Return the config with its data set as `data`, if that is here. Nothing is downloaded unasked."""
    if given.get("mode", "train") != "train" or "mean_seq" in given:
        return config
    data = given["data"] if "data" in given else None if config.trainer == "torchtitan" else local_data(config)
    if data is None:
        return config if config.trainer == "torchtitan" else with_full_rows(config)  # whose rows always are
    options = {**config.options, "data": os.fspath(data)}
    if config.main and config.tokenizer and config.tokenizer != config.model:
        options["tokenizer"] = os.fspath(find_path(config.tokenizer, config.main) or config.tokenizer)
    return replace(config, options=options)
