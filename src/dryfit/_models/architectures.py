"""Finds the config of a torchtitan model, or of a Hub id that cannot be fetched, among the known architectures."""

import re
import tomllib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from dryfit._base.errors import ModelError
from dryfit._workload.option import in_words

_TORCHTITAN_FAMILIES = ("llama3", "llama4", "qwen3", "deepseek_v3", "gpt_oss")
_ATTENTION_VARIANT = re.compile(r"_(flex|varlen|irope)(_attn)?$")  # the same weights, under another mask or kernel
_SHAPE_KEYS = ("model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size")
# The words in a Hub id that tell of other weights, and not of other shapes.
_SAME_SHAPES = {"meta", "instruct", "chat", "base", "thinking", "2507", "hf", "bf16", "fp16", "dequantized"}


@cache
def builtin_models() -> Mapping[str, Mapping[str, Any]]:
    return _table("builtin_models.toml")


def torchtitan_config(name: str) -> dict[str, Any]:
    """Return the config of NAME/FLAVOR, as torchtitan's model.name and model.flavor spell them."""
    family, _, flavor = name.partition("/")
    family = family.removesuffix("_ft")
    step = "For another, pass its config.json as MODEL, and torchtitan's file with --config."
    if family not in _TORCHTITAN_FAMILIES:
        raise ModelError(f"Of torchtitan's models, dryfit has {in_words(_TORCHTITAN_FAMILIES)}, not {family!r}. {step}")
    sizes = {size.lower(): size for size in _sizes(family)}
    if (size := sizes.get(_ATTENTION_VARIANT.sub("", flavor).lower())) is None:
        raise ModelError(f"torchtitan's {family} has the flavors {in_words(_sizes(family))}, not {flavor!r}. {step}")
    return _config(family, size)


def torchtitan_name(name: str, config: Mapping[str, Any]) -> str:
    """Return NAME/FLAVOR of the model of torchtitan's that has this config's shapes."""
    for family in _TORCHTITAN_FAMILIES:
        for size in _sizes(family):
            known = _config(family, size)
            if all(known.get(key) == config.get(key) for key in _SHAPE_KEYS):
                return f"{family}/{size}"
    raise ModelError(f"torchtitan has no flavor with the shapes of {name}. Use another --trainer, or drop --emit.")


def known_config(hub_id: str) -> tuple[str, dict[str, Any]] | None:
    """Return the name and the config of the architecture that a Hub id is known to have, going by its name."""
    wanted = _plain_name(hub_id)
    known = {
        _plain_name(spelling): (name, entry["config"])
        for name, entry in builtin_models().items()
        if "config" in entry
        for spelling in (name, entry["source"])
    }
    for family in _architectures():
        for size in _sizes(family):
            if wanted in _architectures()[family][size].get("ids", ()):
                known[wanted] = f"{family} {size}", _config(family, size)
    if wanted not in known:
        return None
    name, config = known[wanted]
    return name, config | ({"dtype": "float16"} if hub_id.lower().endswith("-fp16") else {})


def _plain_name(hub_id: str) -> str:
    name = re.sub(r"^llama(?=\d)", "llama-", hub_id.rpartition("/")[2].lower())
    return "-".join(word for word in re.split(r"[-_]", name) if word not in _SAME_SHAPES)


def _sizes(family: str) -> list[str]:
    return [size for size in _architectures()[family] if size != "shared"]


def _config(family: str, size: str) -> dict[str, Any]:
    sizes = _architectures()[family]
    like = sizes[size].get("like")
    start = _config(family, like) if like in sizes else builtin_models()[like]["config"] if like else {}
    shared = {} if like in sizes else sizes.get("shared", {})
    settings = {name: value for name, value in (start | shared | sizes[size]).items() if name not in ("like", "ids")}
    return {name: None if value == "none" else value for name, value in settings.items()}  # TOML has no null


@cache
def _architectures() -> Mapping[str, Any]:
    return _table("architectures.toml")


def _table(name: str) -> dict[str, Any]:
    return tomllib.loads((files(__package__) / name).read_text(encoding="utf-8"))
