"""Builds a transformers model from its config. No code from a repository is run."""

import importlib.util
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import transformers
from transformers.models.auto import modeling_auto

from dryfit._base.errors import ModelError, summarize
from dryfit._capture.huggingface_inputs import example_for, setting
from dryfit._capture.source import Building, Source

# Tried in order when a config names no class that transformers has.
_TASKS = (
    "MASKED_LM",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "IMAGE_TEXT_TO_TEXT",
    "CAUSAL_LM",
    "IMAGE_CLASSIFICATION",
    "CTC",
)
_KERNEL_SETTING = re.compile(r"_?(attn|experts)_implementation(_internal)?")


def load_huggingface(name: str, settings: Mapping[str, Any], building: Building, checkpoint: str | None) -> Source:
    model_type = settings.get("model_type")
    if not isinstance(model_type, str):
        advice = "Pass its base model with --lora RANK" if "peft_type" in settings else "Use file.py:factory"
        raise ModelError(f"The config of {name} has no model_type, so it is not a transformers model. {advice}.")
    if model_type not in transformers.CONFIG_MAPPING:
        if "auto_map" in settings:
            raise ModelError(
                f"{name} needs code from its own repository, which dryfit does not run. "
                "If you trust it, build the model in a function of your own and pass file.py:factory."
            )
        raise ModelError(
            f"{name} has the architecture {model_type!r}, which transformers {transformers.__version__} does not know. "
            "Upgrade with: pip install --upgrade transformers"
        )
    config = transformers.CONFIG_MAPPING[model_type].from_dict(without_kernel_names(settings))
    with _no_kernel_downloads():
        model_class, assumptions = _model_class(config), []
    if model_class.__name__.endswith("SequenceClassification") and setting(config, "pad_token_id") is None:
        config.pad_token_id = config.get_text_config().pad_token_id = 0  # a batch is refused without one
    if checkpoint is None:
        with building():
            model = model_class._from_config(config)
    else:
        model, missing = _pretrained(model_class, config, checkpoint)
        if missing:
            assumptions.append(f"The checkpoint has no {', '.join(missing[:3])}, so those weights are random")
    if not set(config.architectures or ()) & {type(model).__name__}:
        assumptions.append(f"The config names no class that transformers has, so {type(model).__name__} was built")
    return Source(model, lambda workload: example_for(model, workload, with_labels=True), assumptions=assumptions)


def _pretrained(model_class: Any, config: Any, checkpoint: str) -> tuple[Any, list[str]]:
    """Load the model, and list the weights that the checkpoint lacks.

    Only safetensors are read, since a pickle can run code.
    """
    try:
        model, report = model_class.from_pretrained(
            checkpoint, config=config, use_safetensors=True, output_loading_info=True
        )
    except OSError as error:
        raise ModelError(
            f"The weights of {checkpoint} could not be had as safetensors ({summarize(error)}). "
            "Download them, and pass their folder."
        ) from error
    return model, sorted(report["missing_keys"])


def _no_kernel_downloads() -> AbstractContextManager[object]:
    """Block kernel downloads. Some model files fetch and run flash attention from the Hub on import."""
    if importlib.util.find_spec("kernels") is None:
        return nullcontext()
    return patch("kernels.get_kernel", side_effect=ImportError("dryfit downloads no kernels"))


def without_kernel_names(value: Any) -> Any:
    """Copy the settings without kernel repositories, which transformers would download and run."""
    if isinstance(value, Mapping):
        return {key: without_kernel_names(item) for key, item in value.items() if not _KERNEL_SETTING.fullmatch(key)}
    return [without_kernel_names(item) for item in value] if isinstance(value, list) else value


def _model_class(config: Any) -> Any:
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    tables = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in _TASKS]
    if getattr(config, "is_encoder_decoder", False):
        del tables[0]
    for table in (*tables, modeling_auto.MODEL_MAPPING_NAMES):
        if names := table.get(config.model_type):
            return getattr(transformers, names if isinstance(names, str) else names[0])
    raise ModelError(f"transformers has no model class for {config.model_type!r}. Name one in 'architectures'.")
