"""Adds a saved peft adapter to its base model, through peft's own config."""

import copy
import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from dryfit._base.errors import ModelError, summarize
from dryfit._capture.peft_support import import_peft, time_limited_patterns
from dryfit._capture.sources.stored_tensors import listed
from dryfit._models.model_spec import Adapter

# The table of transformers' that each of peft's AutoPeftModel classes takes its base from.
_TABLES = {
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM",
    "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM",
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING",
    "FEATURE_EXTRACTION": "MODEL",
}
# These choose only the first values, and would need the base's weights, a data set or a tokenizer to do so.
_INITIALIZATION = re.compile(
    r"init_(lora_)?weights|prompt_tuning_init\w*|tokenizer_\w+|(loftq|eva|corda|lora_ga)_config|runtime_config"
)
_CLASSIFIER = re.compile(r"base_model\.(model\.)?(score|classifier|classification_head)(\.out_proj)?\.weight")
_WRAPPER_NAMES = re.compile(r"^base_model\.model\.|\.(default|modules_to_save|base_layer)(?=\.|$)")


def adapted_class(adapter: Adapter, config: Any, own: Any) -> Any:
    """Return the class that the adapter was trained on, given the class that the base's config names."""
    task, mapping = str(adapter.settings.get("task_type")), adapter.settings.get("auto_mapping")
    if task.endswith("_LM") and own.can_generate():  # the table would drop a vision tower, or lack the model
        return own
    if task in _TABLES:
        names = getattr(modeling_auto, f"{_TABLES[task]}_MAPPING_NAMES").get(config.model_type)
        if not names:
            raise ModelError(f"{adapter.label} is for {task}, which transformers has no {config.model_type} model for.")
        return getattr(transformers, names if isinstance(names, str) else names[0])
    named = getattr(transformers, str(mapping.get("base_model_class")), None) if isinstance(mapping, dict) else None
    return named if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel) else own


def label_count(adapter: Adapter) -> int | None:
    """Return how many labels the adapter's head has, which only its weights record."""
    heads = (tensor for name, tensor in adapter.headers.tensors.items() if _CLASSIFIER.fullmatch(name))
    return next((head.shape[0] for head in heads if head.shape and 0 < head.shape[0] <= 1_000_000), None)


def add_adapter(model: Any, adapter: Adapter) -> Any:
    """Return peft's wrapper around the model, which is edited in place, with the adapter ready to be trained."""
    peft = import_peft()
    _fit_vocabulary(model, adapter)
    try:
        config = _config_class(adapter).from_peft_type(**_shaping_settings(adapter.settings))
        with time_limited_patterns():
            return peft.get_peft_model(model, config)
    except ModelError:
        raise
    except Exception as error:  # peft checks few of the values, and fails wherever it meets a wrong one
        raise ModelError(f"peft cannot apply {adapter.label} ({summarize(error)}). Check it and its base.") from error


def _config_class(adapter: Adapter) -> Any:
    peft, kind = import_peft(), adapter.settings["peft_type"]
    if kind not in peft.PEFT_TYPE_TO_CONFIG_MAPPING:
        raise ModelError(
            f"{adapter.label} has the peft_type {kind!r}, which peft {peft.__version__} does not know. "
            "Upgrade with: pip install --upgrade peft"
        )
    if kind == "XLORA" or adapter.settings.get("megatron_config"):
        raise ModelError(
            f"{adapter.label} has peft load other files or code, which dryfit does not do. Use file.py:factory."
        )
    return peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind]


def _shaping_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in settings.items() if not _INITIALIZATION.fullmatch(name)}
    if settings["peft_type"] != "LORA" and "init_weights" in settings:  # Bone's and MiSS's decide the shapes
        kept["init_weights"] = settings["init_weights"]
    return copy.deepcopy(kept) | {"inference_mode": False, "base_model_name_or_path": None}


def _fit_vocabulary(model: Any, adapter: Adapter) -> None:
    """Resize the embedding to the adapter's. peft saves a whole one when tokens were added for training."""
    stored = {_WRAPPER_NAMES.sub("", name): tensor.shape for name, tensor in adapter.headers.tensors.items()}
    for name, module in model.named_modules():
        shape = stored.get(f"{name}.weight", ())
        is_resized = len(shape) == 2 and shape[0] != getattr(module, "num_embeddings", shape[0])
        if is_resized and module is model.get_input_embeddings():
            model.resize_token_embeddings(shape[0], mean_resizing=False)
            return


def adapter_warnings(wrapper: Any, adapter: Adapter) -> list[str]:
    """Warn of settings that peft does not know, and of saved tensors that the adapter that was built lacks."""
    config = wrapper.active_peft_config
    warnings = adapter.headers.warnings()
    known = {field.name for field in dataclasses.fields(config)}
    if unknown := [name for name, value in adapter.settings.items() if value and name not in known]:
        warnings.append(f"adapter_config.json has {listed(unknown)}, which this peft ignores. Upgrade peft")
    if config.is_prompt_learning:  # what it saves is the encoder's output, and not its weights
        return warnings
    built = {_WRAPPER_NAMES.sub("", name): tensor.shape for name, tensor in wrapper.state_dict().items()}
    stored = adapter.headers.tensors
    unmatched = [name for name in stored if built.get(_WRAPPER_NAMES.sub("", name)) != stored[name].shape]
    # Names alone may differ, where peft renames them as it loads.
    if unmatched and sum(tensor.numel for tensor in stored.values()) != wrapper.get_nb_trainable_parameters()[0]:
        warnings.append(
            f"The adapter's weights hold tensors of {sum(stored[name].nbytes for name in unmatched):,} bytes that "
            f"adapter_config.json does not give on this base, or gives in other shapes: {listed(unmatched)}"
        )
    return warnings
