"""Restores a cache as a folder that transformers loads."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from dryfit._base.errors import DryfitError
from dryfit._base.folders import staged_folder
from dryfit._commands.weights.cache import WeightCache
from dryfit._commands.weights.checkpoint import INDEX_NAME, SINGLE_NAME, WEIGHTS_KEY, read_checkpoint
from dryfit._commands.weights.configs import json_text
from dryfit._commands.weights.decoding import decode
from dryfit._commands.weights.layout import Layout, StoredWeight, fill_shards
from dryfit._commands.weights.planning import workload_of
from dryfit._commands.weights.result import Unpacked
from dryfit._commands.weights.target_folder import ReplacementRule, check_room
from dryfit._commands.weights.tokenizer_files import copy_tokenizer
from dryfit._models.hub import COMPANION_FILES, TOKENIZER_FILES
from dryfit._report.progress import progress
from dryfit._results.base import basis_of
from dryfit._transform.cache_families import FAMILIES, HEAD
from dryfit._transform.cache_schemes import Array

FILE_CAP_BYTES = 2**29  # a file is built in memory
_STORAGE_KEYS = ("torch_dtype", "quantization_config", WEIGHTS_KEY)
_MARK = b'"written_by":"dryfit"'  # in the metadata, which opens the header and which any other writer replaces
_HEAD_BYTES = 128
_OWN_FILES = {"config.json", SINGLE_NAME, INDEX_NAME, *TOKENIZER_FILES, *COMPANION_FILES}


def _is_model_file(name: str) -> bool:
    return name in _OWN_FILES or bool(re.fullmatch(r"model-\d{5}-of-\d{5}\.safetensors", name))


def model_replacement_rule(force: bool, cache: WeightCache, model: object = None) -> ReplacementRule:
    """Return when `unpack` may replace a folder: only if the weights show that dryfit wrote them.

    File names prove nothing, since an original checkpoint has the same ones.
    """

    def is_own_folder(folder: Path) -> bool:
        paths = list(folder.glob("*.safetensors"))
        return bool(paths) and (all(map(_is_marked, paths)) or _holds_decoded_values(folder, cache))

    return ReplacementRule(force, _is_model_file, is_own_folder, inputs=[cache.manifest_path, cache.folder, model])


def _is_marked(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return _MARK in file.read(_HEAD_BYTES)
    return False


def _holds_decoded_values(folder: Path, cache: WeightCache) -> bool:
    """Recognise a folder from the first release, which left no mark, by this cache's own rounded values.

    An unquantized cache decodes to the original's values, so there they prove nothing.
    """
    try:
        layout, records = cache.expected_layout(), cache.tensors()
        if not any(stored.is_quantized for stored in layout.stored):
            return False
        held = read_checkpoint(folder, folder)
        for stored in _untied(layout):
            for name, values in decode(stored, records, layout.scheme).items():
                if name not in held or not np.array_equal(held.pop(name).read(), values):
                    return False
    except (DryfitError, KeyError, ValueError):  # the folder or the cache is faulty
        return False
    return not held


def _untied(layout: Layout) -> Iterator[StoredWeight]:
    """Yield the weights with a stored head as a tensor of its own, since it no longer equals the embedding."""
    for stored in layout.stored:
        if stored.weight.name == HEAD:
            parts = (stored.weight.parts[0]._replace(name=HEAD),)
            yield stored._replace(weight=replace(stored.weight, parts=parts))
        else:
            yield stored


def unpack_cache(cache: WeightCache, layout: Layout, target: Path, *, force: bool = False) -> Unpacked:
    scheme, records = layout.scheme, cache.tensors()
    weights = {stored.weight.name: stored for stored in _untied(layout)}
    sizes = {name: Array(s.weight.shape, s.weight.dtype or scheme.dtype).nbytes for name, s in weights.items()}
    files = list(fill_shards(sizes, FILE_CAP_BYTES))
    assumptions = [f"The values are those that {scheme.name} decodes to, and not the source's"]
    is_refined = scheme.bits and cache.origin and cache.origin.method == "refined"
    if is_refined and not cache.is_plain and FAMILIES[cache.config["model_type"]].rewrites_head:
        assumptions.append("The head is untied, centred and scaled as it was packed, with the final norm to match")

    total_bytes = sum(sizes.values())
    weight_map: dict[str, str] = {}
    rule = model_replacement_rule(force, cache)
    with staged_folder(target, rule.check) as folder, progress("Unpacking", total_bytes) as advance:
        check_room(target, folder, total_bytes)
        for number, names in enumerate(files, start=1):
            file = SINGLE_NAME if len(files) == 1 else f"model-{number:05}-of-{len(files):05}.safetensors"
            tensors: dict[str, NDArray[Any]] = {}
            for name in names:
                tensors |= decode(weights[name], records, scheme)
                advance(sizes[name])
            _save(tensors, folder / file)
            weight_map |= dict.fromkeys(tensors, file)
        if len(files) > 1:
            index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
            (folder / INDEX_NAME).write_text(json_text(index), encoding="utf-8")
        copy_tokenizer(cache.folder, folder)
        if cache.config:
            (folder / "config.json").write_text(json_text(_config_for(cache, layout)), encoding="utf-8")
        written = sorted(path.name for path in folder.iterdir())
    return Unpacked(
        workload=workload_of(str(cache.folder), scheme.name),
        assumptions=assumptions,
        warnings=[],
        basis=basis_of(counted=("nbytes", "tensor_count")),
        directory=str(target),
        dtype=scheme.dtype,
        nbytes=total_bytes,
        tensor_count=len(weight_map),
        files=written,
    )


def _config_for(cache: WeightCache, layout: Layout) -> dict[str, Any]:
    """Return the unpacked model's config: the source's, without the settings about the source's files."""
    config = {key: value for key, value in cache.config.items() if key not in _STORAGE_KEYS}
    config["dtype"] = layout.scheme.dtype
    if not cache.is_plain:
        config.pop("auto_map", None)  # its code is not copied
        config["architectures"] = [FAMILIES[config["model_type"]].class_name]
        config["tie_word_embeddings"] = all(weight.name != HEAD for weight in layout.weights)
    return config


def _save(tensors: dict[str, NDArray[Any]], path: Path) -> None:
    contiguous = {name: np.require(values, requirements="C") for name, values in tensors.items()}
    path.write_bytes(safetensors.numpy.save(contiguous, {"format": "pt", "written_by": "dryfit"}))
    with path.open("r+b") as file:  # the library writes the keys in a random order, and equal runs should agree
        head = file.read(_HEAD_BYTES)
        file.seek(0)
        file.write(head.replace(_MARK + b',"format":"pt"', b'"format":"pt",' + _MARK))
