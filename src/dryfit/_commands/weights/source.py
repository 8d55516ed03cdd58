"""The model that is packed: its checkpoint, matched with the weights that its config calls for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dryfit._base.errors import ModelError
from dryfit._commands.weights.architecture import Architecture, architecture_of, ignored_settings
from dryfit._commands.weights.checkpoint import WEIGHTS_KEY, SavedTensor, read_checkpoint, weights_in
from dryfit._commands.weights.weight import Weight, WeightPart
from dryfit._transform.cache_families import HEAD, ROUTER, Kind

# A plain cache has only the names to go by.
_TABLE = re.compile(r"embed|(^|\.)(wte|wpe|shared)\.")


@dataclass(frozen=True)
class SourceModel:
    """A checkpoint that is ready to pack, with its config."""

    name: str
    folder: Path
    place: Path  # of the weights: a file, an index, or the folder
    config: Mapping[str, Any]
    architecture: Architecture | None  # None for a plain cache
    tensors: Mapping[str, SavedTensor]  # by the name of a part
    warnings: list[str]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in set(self.tensors.values()))

    def weights(self, *, legacy: bool = False) -> list[Weight]:
        if self.architecture is not None:
            return self.architecture.weights(legacy=legacy)
        return plain_weights({name: (tensor.shape, tensor.dtype) for name, tensor in self.tensors.items()})


def plain_weights(tensors: Mapping[str, tuple[tuple[int, ...], str]]) -> list[Weight]:
    """Classify a checkpoint's tensors for --keep-names, by their names, shapes and dtypes alone."""
    weights = []
    for name, (shape, dtype) in sorted(tensors.items()):
        is_float = "float" in dtype
        is_matrix = is_float and len(shape) == 2 and all(shape) and name.rpartition(".")[2] == "weight"
        kind: Kind = (
            "plain" if not is_matrix or ROUTER.search(name) else "embedding" if _TABLE.search(name) else "linear"
        )
        weights.append(Weight(name, kind, (WeightPart(name, shape),), dtype=None if is_float else dtype))
    return weights


def check_packable(name: str, config: Mapping[str, Any], *, keep_names: bool) -> None:
    """Refuse a model that its config shows cannot be packed, before any weights are downloaded."""
    if config.get("quantization_config"):
        raise ModelError(f"{name} is quantized already. Pack from the model that it was made of.")
    if not keep_names:
        architecture_of(name, config)


def open_source(name: str, place: Path, config: Mapping[str, Any], *, keep_names: bool) -> SourceModel:
    check_packable(name, config, keep_names=keep_names)
    folder = place if place.is_dir() else place.parent
    place = weights_in(folder, config.get(WEIGHTS_KEY)) if place == folder else place
    saved = read_checkpoint(place, folder)
    if keep_names:
        if clash := next((key for key in saved if key.rpartition(".")[2] in ("q_weight", "q_scale")), None):
            raise ModelError(
                f"{name} has {clash}, so it is quantized already. Pack from the model that it was made of."
            )
        return SourceModel(name, folder, place, config, None, saved, [])
    architecture = architecture_of(name, config)
    family, table = architecture.family, architecture.token_table
    warnings = ignored_settings(config, family)
    is_bare = not any(key.startswith(family.prefix) for key in saved)
    tensors = {family.prefix + key if is_bare and key != HEAD else key: tensor for key, tensor in saved.items()}
    if architecture.tied and HEAD in tensors:
        head = tensors.pop(HEAD)  # safetensors keeps one name of a tied pair, and it may be this one
        if not _same_values(tensors.setdefault(table, head), head):
            warnings.append(f"The config ties {HEAD} to {table}, but they differ, so both are stored")
            tensors[HEAD], config = head, {**config, "tie_word_embeddings": False}
            architecture = architecture_of(name, config)

    used = {
        part.name: _matching(name, tensors, part.name, part.shape[::-1] if weight.transposed_parts else part.shape)
        for weight in architecture.weights()
        for part in weight.parts
    }
    warnings += _unused_warnings(name, architecture, [key for key in tensors if key not in used])
    return SourceModel(name, folder, place, config, architecture, used, warnings)


def _unused_warnings(model: str, architecture: Architecture, names: list[str]) -> list[str]:
    """Warn of tensors that are left out, and raise if one belongs to the language model itself."""
    family = architecture.family
    unused = [name for name in names if not re.fullmatch(family.ignored, name)]
    if inner := [name for name in unused if name.startswith((family.prefix, "lm_head."))]:
        raise ModelError(
            f"{model} has {len(inner)} tensors that its config and MLC's {architecture.model_type} have no place for, "
            f"such as {inner[0]}. Correct the config, or add --keep-names for a plain cache."
        )
    return [f"Left out, as no part of the language model: {', '.join(unused[:5])}"] if unused else []


def _matching(model: str, tensors: Mapping[str, SavedTensor], name: str, shape: tuple[int, ...]) -> SavedTensor:
    tensor = tensors.get(name)
    if tensor is None:
        advice = (
            'If the head is tied, set "tie_word_embeddings": true'
            if name == HEAD
            else "Check that they belong together"
        )
        raise ModelError(f"The config of {model} calls for {name}, which its checkpoint lacks. {advice}.")
    if tensor.shape != shape:
        raise ModelError(
            f"{name} is {list(tensor.shape)} in {model}, but its config calls for {list(shape)}. Correct the config."
        )
    if "float" not in tensor.dtype:
        raise ModelError(f"{name} is {tensor.dtype} in {model}. Pack from weights that are not quantized.")
    return tensor


def _same_values(first: SavedTensor, second: SavedTensor) -> bool:
    if first is second:
        return True
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    pairs = zip(first.as_matrix().windows(), second.as_matrix().windows(), strict=True)
    return all(np.array_equal(left.view(np.uint8), right.view(np.uint8)) for (_, left), (_, right) in pairs)
