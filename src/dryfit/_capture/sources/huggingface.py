"""Builds a transformers model as `from_pretrained` would, without its weights. No code from a repository is run."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from dryfit._base.errors import ModelError, summarize
from dryfit._capture.config_settings import setting
from dryfit._capture.generation_settings import GENERATION_CONFIG, load_generation_config
from dryfit._capture.hub_kernels import no_kernel_downloads
from dryfit._capture.huggingface_inputs import example_for
from dryfit._capture.media.towers import Towers
from dryfit._capture.media.wrappers import runnable_part
from dryfit._capture.session import weightless
from dryfit._capture.source import Building, Source
from dryfit._capture.sources import adapter, ties
from dryfit._capture.sources.checkpoint_notes import checkpoint_notes
from dryfit._capture.sources.dtypes import keep_in_fp32, loaded_dtype, named_tensors
from dryfit._capture.sources.stored_tensors import match_tensors, unquantized_modules
from dryfit._ir.quantization_facts import STORED_WHOLE_FACT
from dryfit._ir.trace import ADAPTER_FACT, UNTIED_FACT
from dryfit._models.model_spec import ModelSpec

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


def load_huggingface(spec: ModelSpec, building: Building, *, reads_weights: bool = False) -> Source:
    config = _config(spec.name, spec.content)
    with no_kernel_downloads():
        own_class = _model_class(config)
        model_class = adapter.adapted_class(spec.adapter, config, own_class) if spec.adapter else own_class
    if model_class.__name__.endswith("SequenceClassification") and setting(config, "pad_token_id") is None:
        config.pad_token_id = config.get_text_config().pad_token_id = 0  # a batch is refused without one
    if spec.adapter and (labels := adapter.label_count(spec.adapter)):
        config.num_labels = labels
    config.dtype = loaded_dtype(config, spec.content, spec.headers)
    if reads_weights and spec.checkpoint:
        model = _pretrained(model_class, config, spec.checkpoint)
    else:
        with building():
            model = _built(model_class, config, config.dtype)
    if model.can_generate():
        model.generation_config = load_generation_config(
            spec.name, spec.content, spec.side_files.get(GENERATION_CONFIG)
        )

    if (part := runnable_part(model)) is not model:
        model.forward = lambda **inputs: part(**inputs)
    source = Source(model, partial(example_for, part, with_labels=True, towers=Towers(part, spec.side_files)))
    _follow_checkpoint(source, spec, compares=model_class is own_class)
    if model_class is own_class and model_class.__name__ not in (config.architectures or ()):
        source.assumptions.append(
            f"The config names no class that transformers has, so {model_class.__name__} was built"
        )
    if spec.adapter:
        with building():
            wrapper = adapter.add_adapter(model, spec.adapter)
        # Other adapters lie inside the model, whose modules the wrapper would only rename.
        source.model = wrapper if wrapper.active_peft_config.is_prompt_learning else model
        source.facts[ADAPTER_FACT] = kind = spec.adapter.settings["peft_type"]
        source.assumptions.append(f"The {kind} adapter lies unmerged on a frozen {model_class.__name__}")
        source.warnings += adapter.adapter_warnings(wrapper, spec.adapter)
    source.kept_in_fp32 = cache(partial(_kept_in_fp32, spec, config, model_class, dict(named_tensors(source.model))))
    return source


def _built(model_class: Any, config: Any, dtype: Any) -> Any:
    config = copy.deepcopy(config)
    for part in filter(None, (config, *(getattr(config, name, None) for name in config.sub_configs))):
        part.dtype = dtype or part.dtype  # as from_pretrained does; an older _from_config leaves inner models their own
    model = model_class._from_config(config, dtype=dtype)
    keep_in_fp32(model, dtype)
    return model


def _follow_checkpoint(source: Source, spec: ModelSpec, *, compares: bool) -> None:
    """Untie what the checkpoint holds apart, and note where else it differs from the model."""
    model: Any = source.model
    headers, untied = spec.headers, None
    source.warnings += [*spec.warnings, *headers.warnings()]
    if headers.tensors:
        is_quantized = "quantization_config" in spec.content
        match = match_tensors(model, headers.tensors, is_quantized=is_quantized)
        if is_quantized:
            source.facts[STORED_WHOLE_FACT] = unquantized_modules(model, headers.tensors, match)
        untied = ties.untied_by_checkpoint(model, headers, match)
        if compares:
            assumptions, warnings = checkpoint_notes(model, headers, match, partial(_relatives, model))
            source.assumptions += assumptions
            source.warnings += warnings
    if untied is None and (untied := ties.untied_by_config(model, spec.content)):
        source.assumptions.append("The config says that the head is not tied, so the checkpoint is taken to hold one")
    if untied:
        ties.untie(model, untied)
        source.facts[UNTIED_FACT] = untied


def _relatives(model: Any) -> Iterator[Any]:
    for table in (modeling_auto.MODEL_MAPPING, modeling_auto.MODEL_FOR_PRETRAINING_MAPPING):
        relative = None
        with suppress(Exception), weightless():  # there is none, or it needs other settings
            relative = _built(table[type(model.config)], model.config, None)
        if relative is not None:
            yield relative


def _kept_in_fp32(
    spec: ModelSpec, config: Any, model_class: Any, tensors: Mapping[str, torch.Tensor], dtype: torch.dtype
) -> set[int]:
    """Build the model again in the dtype, since only its constructor knows which tensors ignore that."""
    with weightless():
        model = _built(model_class, config, dtype)
        if spec.adapter and (wrapper := adapter.add_adapter(model, spec.adapter)).active_peft_config.is_prompt_learning:
            model = wrapper
    wide = (name for name, tensor in named_tensors(model) if tensor.dtype == torch.float32)
    return {id(tensors[name]) for name in wide if name in tensors}


def _config(name: str, settings: Mapping[str, Any]) -> Any:
    model_type = settings.get("model_type")
    if not isinstance(model_type, str):
        advice = (
            "Name it adapter_config.json, or pass its base with --lora RANK"
            if "peft_type" in settings
            else "Use file.py:factory"
        )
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
    return transformers.CONFIG_MAPPING[model_type].from_dict(without_kernel_names(settings))


def _pretrained(model_class: Any, config: Any, checkpoint: str) -> Any:
    """Load the model with its weights. Only safetensors are read, since a pickle can run code."""
    try:
        return model_class.from_pretrained(checkpoint, config=config, use_safetensors=True)
    except OSError as error:
        raise ModelError(
            f"The weights of {checkpoint} could not be had as safetensors ({summarize(error)}). "
            "Download them, and pass their folder."
        ) from error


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
