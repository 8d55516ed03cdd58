"""Unties the weights that `from_pretrained` would load apart, although the config class ties them."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from dryfit._base.errors import DryfitError
from dryfit._capture.early_transformers import ties_stored_copies
from dryfit._capture.sources.stored_tensors import Match
from dryfit._models.headers import Headers

_TEXT_CONFIGS = ("text_config", "decoder")


def untied_by_checkpoint(model: Any, headers: Headers, match: Match) -> list[str] | None:
    """Return the tied weights that the checkpoint holds values of their own for, or None if it cannot tell."""
    if not headers.is_whole:
        return None
    groups: dict[str, list[str]] = {}
    for target, source in model.all_tied_weights_keys.items():
        groups.setdefault(source, [source]).append(target)
    untied = []
    for names in groups.values():
        stored = [(name, match.sources[name][0]) for name in names if name in match.sources]
        try:
            untied += [
                name
                for name, key in stored[1:]
                if not (ties_stored_copies() and headers.hold_equal_values(stored[0][1], key))
            ]
        except (OSError, DryfitError):
            return None
    return untied


def untied_by_config(model: Any, settings: Mapping[str, Any]) -> list[str]:
    """Return the head, if the file says that it is not tied. T5's config class, for one, ties it whatever is said."""
    parts = [settings, *(settings[name] for name in _TEXT_CONFIGS if isinstance(settings.get(name), dict))]
    stated = {part["tie_word_embeddings"] for part in parts if isinstance(part.get("tie_word_embeddings"), bool)}
    # When transformers 5 saves an untied T5 again, only this setting still tells.
    if stated != {False} and settings.get("scale_decoder_outputs") is not False:
        return []
    head = model.get_output_embeddings()
    names = (f"{name}.weight" for name, module in model.named_modules() if module is head)
    return [name for name in names if name in model.all_tied_weights_keys]


def untie(model: Any, names: list[str]) -> None:
    for name in names:
        owner, _, attribute = name.rpartition(".")
        shared = getattr(model.get_submodule(owner), attribute)
        own = shared.detach().clone()
        setattr(model.get_submodule(owner), attribute, nn.Parameter(own) if isinstance(shared, nn.Parameter) else own)
        model.all_tied_weights_keys.pop(name, None)
