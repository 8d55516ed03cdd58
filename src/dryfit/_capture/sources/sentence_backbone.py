"""The transformer in a sentence-transformers model: which class the library loads, and what it reads from it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from dryfit._base.errors import ModelError
from dryfit._capture.sources.sentence_layers import SENTENCE, TOKENS, Features
from dryfit._models.model_spec import ModelSpec
from dryfit._models.sentence_folder import SentenceModule

# For each task: transformers' table of classes, the output that is read, and the feature that it becomes.
_TASKS = {
    "feature-extraction": ("MODEL", "last_hidden_state", TOKENS),
    "fill-mask": ("MODEL_FOR_MASKED_LM", "logits", TOKENS),
    "sequence-classification": ("MODEL_FOR_SEQUENCE_CLASSIFICATION", "logits", "scores"),
    "text-generation": ("MODEL_FOR_CAUSAL_LM", "logits", "causal_logits"),
    "any-to-any": ("MODEL_FOR_MULTIMODAL_LM", "logits", "causal_logits"),
    "retrieval": ("MODEL_FOR_RETRIEVAL", "embeddings", TOKENS),
}
# Of these encoder-decoders the library loads only the encoder. The first kinds have a class for it.
_ENCODER_CLASSES = {
    "t5": "T5EncoderModel",
    "mt5": "MT5EncoderModel",
    "umt5": "UMT5EncoderModel",
    "longt5": "LongT5EncoderModel",
    "udop": "UdopEncoderModel",
    "switch_transformers": "SwitchTransformersEncoderModel",
    "prophetnet": "ProphetNetEncoder",
    "t5gemma": "T5GemmaEncoderModel",
}
_OTHER_ENCODERS = (
    *("blenderbot", "blenderbot-small", "m2m_100", "marian", "moonshine"),
    *("pegasus", "pegasus_x", "t5gemma2", "whisper"),
)


def as_loaded(described: SentenceModule) -> ModelSpec:
    """Return the transformer's spec with the class that its task loads, whatever `architectures` says."""
    from transformers.models.auto import modeling_auto

    assert described.transformer is not None
    settings, task = described.settings, described.settings["transformer_task"]
    if not isinstance(task, str) or task not in _TASKS:
        raise ModelError(
            f"{described.transformer.name} has the transformer_task {task!r}, which dryfit does not know. "
            "Build the model in file.py:factory."
        )
    config = {**described.transformer.content, **(settings.get("config_kwargs") or settings.get("config_args") or {})}
    model_type, stated = config.get("model_type"), config.get("architectures") or []
    names = getattr(modeling_auto, f"{_TASKS[task][0]}_MAPPING_NAMES", {}).get(model_type, stated)
    if task == "feature-extraction" and model_type in _ENCODER_CLASSES:
        names = _ENCODER_CLASSES[model_type]
        config["is_encoder_decoder"] = False
    if task == "sequence-classification" and not any(name.endswith("ForSequenceClassification") for name in stated):
        config |= {"id2label": {"0": "score"}, "label2id": {"score": 0}, "num_labels": 1}
    candidates = [names] if isinstance(names, str) else list(names)
    config["architectures"] = [name for name in candidates if name in stated] or candidates[:1]
    return replace(described.transformer, content=config)


class Transformer(nn.Module):
    def __init__(self, model: Any, settings: Mapping[str, Any]) -> None:
        super().__init__()
        task, limit = settings["transformer_task"], settings.get("max_seq_length")
        is_encoder_only = task == "feature-extraction" and model.config.model_type in _OTHER_ENCODERS
        self.model = model.get_encoder() if is_encoder_only else model
        for config in (model.config, model.config.get_text_config()):
            if hasattr(config, "use_cache"):
                config.use_cache = False
        self.max_seq_length = limit if isinstance(limit, int) and limit > 0 else None
        _, output, feature = _TASKS[task]
        self.is_cross_encoder = feature != TOKENS
        self.has_two_towers = hasattr(model, "get_text_features") and hasattr(model, "get_image_features")
        modalities = settings.get("modality_config") or {}
        call: Mapping[str, Any] = modalities.get("text") or next(iter(modalities.values()), {})
        stated = call.get("method_output_name") or output
        self.output_keys = tuple(stated) if isinstance(stated, list) else (stated,)
        self.feature = settings.get("module_output_name") or feature

    def forward(self, features: Features) -> Features:
        inputs = {name: value for name, value in features.items() if name != "task"}
        if "hidden_states" in self.output_keys:
            inputs["output_hidden_states"] = True
        output = embeddings = self.model(**inputs, return_dict=True)
        if self.has_two_towers:
            return features | {SENTENCE: torch.cat([output.text_embeds, output.image_embeds])}
        for key in self.output_keys:
            embeddings = embeddings[key]
        if embeddings.dim() == 4:  # a convolutional network's map
            embeddings = embeddings.flatten(2).transpose(1, 2)
        return features | {self.feature: embeddings, "all_layer_embeddings": output.get("hidden_states")}


def transformers_in(model: nn.Module) -> list[Any]:
    """Return a sentence-transformers model's transformers, which alone the library adapts and checkpoints."""
    return [module.model for module in model.modules() if isinstance(module, Transformer)]
