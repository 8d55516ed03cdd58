"""Example inputs and labels for a transformers model, from its signature, its config and its task."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from dryfit._base.errors import ModelError, WorkloadError
from dryfit._capture.examples import DEFAULT_IMAGE_SIDE, filled, from_input_flags, unknown
from dryfit._capture.generation_settings import stated_new_tokens
from dryfit._capture.source import Example
from dryfit._workload.workload import Workload

MAX_DEFAULT_SEQ = 2048
DEFAULT_NEW_TOKENS = 128
_SAMPLES_PER_SECOND = 16_000
_AUDIO_SECONDS = 10
_FRAMES_PER_SECOND = 100
_TRANSCRIPT_TOKENS = 64
_CHOICES = 4


def setting(config: Any, *names: str, default: Any = None) -> Any:
    """Return the first of these settings that the config has, or `default`."""
    for name in names:
        with suppress(Exception):  # transformers raises for a setting that differs from layer to layer
            if (value := getattr(config, name)) is not None:
                return value
    return default


def context_length(model: Any) -> int | None:
    config = model.config.get_text_config()
    names = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions", "context_length")
    length = setting(config, *names)
    if not isinstance(length, int) or length <= 0:
        return None
    for name, module in model.named_modules():
        is_position_table = isinstance(module, nn.Embedding) and "position" in name and module.num_embeddings == length
        if is_position_table and module.padding_idx is not None:  # RoBERTa's positions start after the padding index
            return int(length - module.padding_idx - 1)
    return length


def example_for(model: Any, workload: Workload, *, with_labels: bool) -> Example:
    accepted = inspect.signature(model.forward).parameters
    main = model.main_input_name if model.main_input_name in accepted else next(iter(accepted))
    example = Example()
    if workload.mode == "generate":
        example.resolved["new_tokens"] = workload.new_tokens or stated_new_tokens(model) or DEFAULT_NEW_TOKENS
        if (context := context_length(model)) and example.resolved["new_tokens"] >= context:
            example.warnings.append(f"The new tokens alone fill the model's context of {context}")
    if workload.input:
        names = [main, *(name for name in accepted if name != main)]
        example.kwargs = dict(zip(names, from_input_flags(workload, model.dtype), strict=False))
    else:
        example.kwargs[main] = _main_input(model, main, workload, example)
        _add_second_modality(model, main, accepted, workload, example)

    has_decoder = "decoder_input_ids" in accepted and "decoder_input_ids" not in example.kwargs
    if has_decoder and workload.mode != "generate":
        example.kwargs["decoder_input_ids"] = _tokens(model, workload, example)
    if with_labels and workload.mode == "train":
        example.kwargs |= labels_for(model, accepted, example, workload.micro_batch)
    if workload.seq and "seq" not in example.resolved and not workload.input:
        raise WorkloadError(f"{workload.model} takes no tokens, so --seq does not apply. Use --image or --input.")
    if workload.image and "image" not in example.resolved:
        raise WorkloadError(f"{workload.model} is traced without images, so --image does not apply. Use --seq.")
    return example


def _main_input(model: Any, name: str, workload: Workload, example: Example) -> Tensor:
    config, batch = getattr(model.config, "encoder", None) or model.config, workload.micro_batch
    if name == "input_ids":
        tokens = _tokens(model, workload, example)
        if codebooks := setting(config, "num_codebooks"):  # audio tokens come in one row for each codebook
            return filled((batch * codebooks, tokens.shape[1]), _ordinary_token(model.config))
        if type(model).__name__.endswith("MultipleChoice"):
            example.assumptions.append(f"Each question has {_CHOICES} choices")
            return filled((batch, _CHOICES, tokens.shape[1]), _ordinary_token(model.config))
        return tokens
    if name.startswith("pixel_values"):
        return _pixels(config, workload, example).to(model.dtype)
    if name == "input_values" and hasattr(config, "num_mel_bins"):  # a spectrogram of fixed size
        return unknown(batch, config.max_length, config.num_mel_bins).to(model.dtype)
    if name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return unknown(batch, config.num_mel_bins, 2 * config.max_source_positions).to(model.dtype)
    front_end = setting(config, "encoder_config", "audio_config", default=config)
    features = setting(front_end, "feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins")
    if name == "input_values" or (name == "input_features" and features):
        example.assumptions.append(f"Each sample is {_AUDIO_SECONDS} s of audio at 16 kHz; --input gives another")
        if name == "input_features":
            return unknown(batch, _AUDIO_SECONDS * _FRAMES_PER_SECOND, features).to(model.dtype)
        channels = (config.audio_channels,) if hasattr(config, "audio_channels") else ()
        return unknown(batch, *channels, _AUDIO_SECONDS * _SAMPLES_PER_SECOND).to(model.dtype)
    raise ModelError(f"The shape of {name} for {workload.model} is not known. Give it with --input SHAPE[:DTYPE].")


def _add_second_modality(
    model: Any, main: str, accepted: Mapping[str, Any], workload: Workload, example: Example
) -> None:
    """Add the other input of a two-tower model. A vision-language model that generates gets text only."""
    if "pixel_values" not in accepted or "input_ids" not in accepted:
        return
    if main != "input_ids":
        example.kwargs["input_ids"] = _tokens(model, workload, example)
    elif model.can_generate():
        example.assumptions.append("The input is text only, so the vision tower holds memory and does no work")
    else:
        example.kwargs["pixel_values"] = _pixels(model.config, workload, example).to(model.dtype)


def _tokens(model: Any, workload: Workload, example: Example) -> Tensor:
    context, new_tokens = context_length(model), example.resolved.get("new_tokens", 0)
    is_seq2seq = getattr(model.config, "is_encoder_decoder", False)
    after_prompt = 0 if is_seq2seq else new_tokens
    length = workload.seq or max(1, min(context - after_prompt if context else MAX_DEFAULT_SEQ, MAX_DEFAULT_SEQ))
    if context and length + after_prompt > context and "seq" not in example.resolved:
        example.warnings.append(f"{length + after_prompt} tokens are more than the model's context of {context}")
    example.resolved["seq"] = length
    content: Any = _ordinary_token(model.config)
    end = setting(model.config, "eos_token_id")
    if is_seq2seq and isinstance(end, int):  # classification heads read the state at the end token
        content = torch.full((length,), content, dtype=torch.int32, device="cpu")
        content[-1] = end
    return filled((workload.micro_batch, length), content)


def _ordinary_token(config: Any) -> int:
    """Return a token id with no special meaning. A padding token, for example, would trigger a mask."""
    special = set()
    for part in (config, config.get_text_config()):
        for name, value in vars(part).items():
            if name.endswith(("_token_id", "_token_index", "_index")):
                special.update(value if isinstance(value, list) else [value])
    return next(token for token in range(3, len(special) + 4) if token not in special)


def _pixels(config: Any, workload: Workload, example: Example) -> Tensor:
    config = getattr(config, "vision_config", None) or config
    size = workload.image or setting(config, "image_size", default=DEFAULT_IMAGE_SIDE)
    height, width = (size, size) if isinstance(size, int) else size
    example.resolved["image"] = height if height == width else None
    frames = setting(config, "num_frames", "frames_per_clip")
    channels = setting(config, "num_channels", default=3)
    return unknown(workload.micro_batch, *([frames] if frames else []), channels, height, width)


def labels_for(model: Any, accepted: Mapping[str, Any], example: Example, batch: int) -> dict[str, Tensor]:
    """Return the labels that make the model compute its own loss, or {} if their shape is not fixed."""
    task, config = type(model).__name__, model.config
    tokens = example.kwargs.get("decoder_input_ids", example.kwargs.get("input_ids"))
    if "start_positions" in accepted:
        return {"start_positions": filled((batch,), 0), "end_positions": filled((batch,), 0)}
    if "labels" not in accepted:
        return {}
    if task.endswith("CTC"):
        labels = {"labels": filled((batch, _TRANSCRIPT_TOKENS), _ordinary_token(config))}
        if "input_features" in example.kwargs and "attention_mask" in accepted:  # the loss takes its lengths from it
            labels["attention_mask"] = filled(example.kwargs["input_features"].shape[:2], 1)
        return labels
    if task.endswith("SemanticSegmentation"):
        return {"labels": filled((batch, *example.kwargs["pixel_values"].shape[-2:]), 0)}
    if task.endswith("TokenClassification") and tokens is not None:
        return {"labels": filled(tokens.shape, 0)}
    if task.endswith(("Classification", "MultipleChoice", "NextSentencePrediction")) and "Frame" not in task:
        if config.problem_type == "multi_label_classification":
            return {"labels": unknown(batch, config.num_labels)}
        return {"labels": unknown(batch) if config.num_labels == 1 else filled((batch,), 0)}
    if tokens is None:
        return {}
    if codebooks := setting(config, "num_codebooks"):
        return {"labels": filled((batch, tokens.shape[1], codebooks), _ordinary_token(config))}
    sentence_labels = [name for name in ("next_sentence_label", "sentence_order_label") if name in accepted]
    return {"labels": tokens} | {name: filled((batch,), 0) for name in sentence_labels}
