"""Reads the quantization that a checkpoint states in a file beside its config."""

from collections.abc import Mapping
from typing import Any

from dryfit._base.errors import ModelError
from dryfit._ir.quantization_facts import STATED_IN
from dryfit._models.repository import Repository

_MODELOPT_FILE = "hf_quant_config.json"
_METHOD_BY_FILE = {_MODELOPT_FILE: "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_NAMES_OF_BITS = {"bits", "w_bit", "wbits"}


def with_side_quantization(config: Mapping[str, Any], repository: Repository) -> Mapping[str, Any]:
    """Return the config with a `quantization_config` that has the side files' settings. Its own take precedence."""
    own = stated_quantization(config)
    for name in _METHOD_BY_FILE:
        beside = _settings_in(name, repository)
        if beside and not own:
            own = beside | {STATED_IN: name}
        elif beside and isinstance(own, dict) and own.get("quant_method") in (None, beside["quant_method"]):
            own = beside | own
    return {**config, "quantization_config": own} if own else config


def stated_quantization(config: Mapping[str, Any]) -> Any:
    """Return the settings in a config, or in its text model's, or None."""
    text_config = config.get("text_config")
    nested = text_config.get("quantization_config") if isinstance(text_config, dict) else None
    return config.get("quantization_config") or nested or config.get("compression_config")


def _settings_in(name: str, repository: Repository) -> dict[str, Any] | None:
    settings = repository.settings(name)
    if settings is None:
        return None
    if name == _MODELOPT_FILE:
        settings = settings.get("quantization", settings)
        if not isinstance(settings, dict) or "quant_algo" not in settings:
            raise ModelError(f"{repository.label(name)} has no quantization.quant_algo. Correct it, or remove it.")
    is_known = name == _MODELOPT_FILE or not _NAMES_OF_BITS.isdisjoint(settings)
    method = settings.get("quant_method") or settings.get("method") or (_METHOD_BY_FILE[name] if is_known else None)
    return settings | {"quant_method": method}
