"""Parses one YAML, JSON or TOML config file, within limits, and tells what kind of file it is."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from dryfit._base.errors import DryfitError
from dryfit._base.files import name_of
from dryfit._base.text_file import read_text
from dryfit._tables.json_file import json_in
from dryfit._tables.surrounding_text import without_fences
from dryfit._trainer_configs.limits import MAX_DEPTH, check_size, check_tree, too_deep
from dryfit._trainer_configs.yaml_text import correction_of, yaml_in

Format = Literal["yaml", "json", "toml"]
Kind = Literal["main", "accelerate", "deepspeed", "fsdp"]  # fsdp is the JSON file that Trainer's fsdp_config may name

_FORMAT_OF_SUFFIX: dict[str, Format] = {".yaml": "yaml", ".yml": "yaml", ".json": "json", ".toml": "toml"}
_TOML_LINE = re.compile(r"^\[[\w.]+\]\s*(#.*)?$", re.MULTILINE)
# tomllib takes time and memory in the square of a dotted key's parts.
_LONG_DOTTED_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){{{MAX_DEPTH}}}""")

_MAIN_KEYS = {"base_model", "model_name_or_path", "output_dir", "per_device_train_batch_size"}
_ACCELERATE_KEYS = {"compute_environment", "distributed_type", "deepspeed_config", "num_machines", "mixed_precision"}
_DEEPSPEED_KEYS = {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping"}


@dataclass(frozen=True)
class ConfigFile:
    """A config file's text, and its keys as plain dicts, lists and scalars."""

    path: Path
    format: Format
    kind: Kind
    text: str
    keys: Mapping[str, Any]
    repeated: tuple[str, ...] = ()  # the keys that YAML sets twice, of which the last counts

    @property
    def label(self) -> str:
        return name_of(self.path)

    def with_text(self, text: str) -> Self:
        """Return the same file as it would be with this text."""
        parsed = parse_config(self.path, text, self.format)
        return replace(self, text=parsed.text, keys=parsed.keys, repeated=parsed.repeated)


def read_config(path: Path) -> ConfigFile:
    return parse_config(path, read_text(path))


def parse_config(path: Path, text: str, format: Format | None = None) -> ConfigFile:
    """Parse a file's text. Its suffix gives the format, or else the text does."""
    label = name_of(path)
    check_size(label, text)
    text = without_fences(text)
    format = format or _FORMAT_OF_SUFFIX.get(path.suffix.lower()) or _format_of(text)
    repeated: tuple[str, ...] = ()
    if format == "yaml":
        keys, repeated = yaml_in(label, text)
    else:
        keys = json_in(label, text) if format == "json" else _toml_in(label, text)
    if not keys or not isinstance(keys, dict):
        raise DryfitError(f"{label} holds no keys with values, so it is no trainer's config. Check the path.")
    check_tree(label, keys)
    return ConfigFile(path, format, kind_of(keys), text, keys, repeated)


def kind_of(keys: Mapping[str, Any]) -> Kind:
    if keys.keys() & _MAIN_KEYS:
        return "main"
    if keys.keys() & _DEEPSPEED_KEYS or any(isinstance(keys.get(name), dict) for name in ("bf16", "fp16")):
        return "deepspeed"
    return "accelerate" if keys.keys() & _ACCELERATE_KEYS else "main"


def _format_of(text: str) -> Format:
    return "json" if text.lstrip().startswith("{") else "toml" if _TOML_LINE.search(text) else "yaml"


def _toml_in(label: str, text: str) -> dict[str, Any]:
    if _LONG_DOTTED_KEY.search(text):
        raise too_deep(label)
    try:
        return tomllib.loads(text)
    except RecursionError as error:
        raise too_deep(label) from error
    except ValueError as error:
        raise DryfitError(f"{label} is not valid TOML ({str(error)[:200]}). {correction_of(text)}") from error
