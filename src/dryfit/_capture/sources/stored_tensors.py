"""Compares a transformers model with the tensors in its checkpoint, under transformers' own renamings."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from dryfit._models.weight_file import StoredTensor

_NAMES_SHOWN = 3
_WIDE_FLOATS = ("F16", "BF16", "F32", "F64")
_RECOMPUTED = (r"rotary_emb\.inv_freq", r"(^|\.)(position_ids|num_batches_tracked)$")  # old checkpoints' buffers


class Match(NamedTuple):
    """How a checkpoint's tensors meet a model's.

    `sources` gives the stored tensors that each of the model's is loaded from. `unused` are the stored tensors that
    have no place in the model, and `misshapen` describes each that has one and does not fit it.
    """

    sources: dict[str, list[str]]
    unused: list[str]
    misshapen: list[str]


def match_tensors(model: Any, stored: Mapping[str, StoredTensor], *, is_quantized: bool) -> Match:
    own, transforms = model.state_dict(), get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    converter_of = {pattern: each for each in converters for pattern in each.source_patterns}

    def targets_of(name: str) -> tuple[tuple[str, ...], bool]:
        """Return the model's tensors that a stored one goes into, and whether it is fused, split or reshaped."""
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, own)
        if target not in own:
            return ((name,) if name in own else ()), False
        if pattern is None:
            return (target,), False
        parts = converter_of[pattern].target_patterns
        return tuple(key for part in parts if (key := target.replace(parts[0], part)) in own) or (target,), True

    match, converted, packed = Match({}, [], []), Counter[tuple[str, ...]](), set[str]()
    misfits = {}
    for name in sorted(stored, key=_in_natural_order):
        targets, is_converted = targets_of(name)
        if is_quantized and (is_converted or not targets):
            targets = targets or next(filter(None, (targets_of(weight)[0] for weight in _weights_for(name))), ())
            packed.update(targets)
        for target in targets:
            match.sources.setdefault(target, []).append(name)
        if is_converted:
            converted[targets] += stored[name].numel
        elif targets and stored[name].shape != own[targets[0]].shape:
            misfits[targets[0]] = f"{name} is {_shape(stored[name].shape)}, not {_shape(own[targets[0]].shape)}"
        elif not targets and not (is_quantized and stored[name].numel <= 1):  # such as the scale of a cache
            match.unused.append(name)
    for targets, numel in converted.items():
        if numel != (wanted := sum(own[target].numel() for target in targets)):
            misfits[targets[0]] = f"{targets[0]} has {numel:,} elements, not {wanted:,}"
    match.misshapen.extend(text for target, text in misfits.items() if target not in packed)
    return match


def _weights_for(name: str) -> Iterator[str]:
    """Yield the weights that a quantizer's tensor may belong to, as in qweight, weight.absmax or down_proj_scales."""
    for separator in reversed(list(re.finditer(r"[._]", name))[-6:]):
        stem = name[: separator.start()]
        yield from (stem, f"{stem}.weight")


def _in_natural_order(name: str) -> list[str]:
    """Order names as transformers does, since some of its renamings depend on those before."""
    return [part.zfill(12) if part.isdecimal() else part for part in name.split(".")]


def _shape(shape: Collection[int]) -> str:
    return "x".join(map(str, shape)) or "a scalar"


def skipped_on_purpose(model: Any, names: Collection[str]) -> set[str]:
    """Return the stored tensors that transformers drops without a word."""
    patterns = "|".join((*_RECOMPUTED, *(model._keys_to_ignore_on_load_unexpected or ())))
    return {name for name in names if re.search(patterns, name)}


def absent_parameters(model: Any, match: Match) -> dict[str, int]:
    """Return the size of each parameter that nothing is loaded into, under any of its names."""
    named = dict(model.named_parameters(remove_duplicate=False))
    optional = model._keys_to_ignore_on_load_missing or ()
    loaded = {id(named[name]) for name in named if name in match.sources or any(re.search(p, name) for p in optional)}
    return {name: tensor.numel() for name, tensor in model.named_parameters() if id(tensor) not in loaded}


def unquantized_modules(model: Any, stored: Mapping[str, StoredTensor], match: Match) -> list[str]:
    """Return the modules with a matrix that the checkpoint holds whole, in floats of 16 bits or more."""
    modules = {}
    for name, parameter in model.named_parameters():
        tensors = [stored[source] for source in match.sources.get(name, ())]
        is_wide = all(tensor.dtype in _WIDE_FLOATS for tensor in tensors)
        if parameter.dim() > 1 and is_wide and sum(tensor.numel for tensor in tensors) >= parameter.numel():
            modules[name.rpartition(".")[0]] = True
    return list(modules)


def listed(names: Collection[str]) -> str:
    shown = list(names)[:_NAMES_SHOWN]
    return ", ".join(shown) + (f" and {len(names) - len(shown):,} more" if len(names) > len(shown) else "")
