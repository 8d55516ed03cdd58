"""Example inputs and labels for a transformers model, from its signature, its config and its task."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dryfit._base.errors import ModelError, WorkloadError
from dryfit._capture.config_settings import context_length, contexts_of, ordinary_token, setting
from dryfit._capture.examples import DEFAULT_IMAGE_SIDE, filled, from_input_flags, needless_seq, unknown
from dryfit._capture.generation_settings import stated_new_tokens
from dryfit._capture.media.features import Features, forward_parameters
from dryfit._capture.media.images import USUAL_SIDE, own_side
from dryfit._capture.media.prompt import prompt_for
from dryfit._capture.media.required_inputs import required_inputs
from dryfit._capture.media.sequence import least_length, token_inputs
from dryfit._capture.media.sounds import USUAL_SECONDS, window_seconds
from dryfit._capture.media.towers import Towers, UnknownForm
from dryfit._capture.source import Example
from dryfit._workload.habits.batching import BatchingHabits
from dryfit._workload.workload import Workload

MAX_DEFAULT_SEQ = 2048
DEFAULT_NEW_TOKENS = 128
_LEAST_DEFAULT_TEXT = 128  # tokens beside those of images and audio
_TRANSCRIPT_TOKENS = 64
_CHOICES = 4
_VIDEO_FRAMES = 8
# A model with one of these takes an image as patches, which its processor cuts.
_PATCH_ARGUMENTS = {"grid_thw", "image_grid_thw", "image_grid_hw", "spatial_shapes", "target_sizes", "image_sizes"}
_PATCH_ARGUMENTS |= {"pixel_position_ids", "flattened_patches"}


def example_for(model: Any, workload: Workload, *, with_labels: bool, towers: Towers | None = None) -> Example:
    """Return one batch for the model. `towers` brings the checkpoint's processors, and remembers their work."""
    accepted, towers = forward_parameters(model), towers or Towers(model, {})
    if not accepted:
        raise ModelError(f"{type(model).__name__} has no forward of its own. Pass one of its parts from a factory.")
    main = next(name for name in (model.main_input_name, *accepted) if isinstance(name, str) and name in accepted)
    example, labels = Example(), None
    if workload.mode == "generate":
        example.resolved["new_tokens"] = workload.new_tokens or stated_new_tokens(model) or DEFAULT_NEW_TOKENS
        if (context := contexts_of(model).answer) and example.resolved["new_tokens"] >= context:
            example.warnings.append(f"The new tokens alone fill the model's context of {context}")
    if workload.input:
        names = [main, *(name for name in accepted if name != main)]
        example.kwargs = dict(zip(names, from_input_flags(workload, model.dtype), strict=False))
    elif towers.joins_tokens:
        labels = _add_prompt(model, towers, workload, example)
    else:
        _add_separate_inputs(model, main, towers, workload, example)

    has_decoder = "decoder_input_ids" in accepted and "decoder_input_ids" not in example.kwargs
    if has_decoder and workload.mode != "generate":
        tokens = example.kwargs["decoder_input_ids"] = _tokens(model, workload, example)
        if channels := setting(setting(model.config, "decoder_config"), "num_channels"):  # of audio tokens
            example.kwargs["decoder_input_ids"] = filled((*tokens.shape, channels), 1)
    example.kwargs |= required_inputs(model, example.kwargs, workload.micro_batch)
    if BatchingHabits.of(workload).padding_mask and "attention_mask" in accepted and "input_ids" in example.kwargs:
        example.kwargs["attention_mask"] = _padding_mask(example.kwargs["input_ids"])
    if with_labels and workload.mode == "train":
        example.kwargs |= labels_for(model, accepted, example, workload.micro_batch)
        if labels is not None and example.kwargs.get("labels") is example.kwargs["input_ids"]:
            example.kwargs["labels"] = labels
    if workload.seq and "seq" not in example.resolved and not workload.input:
        raise needless_seq(workload, "takes no tokens", "--image or --input")
    if workload.image and "image" not in example.resolved:
        raise WorkloadError(f"{workload.model} is traced without images, so --image does not apply. Use --seq.")
    return example


def _add_prompt(model: Any, towers: Towers, workload: Workload, example: Example) -> Tensor | None:
    """Add a sequence with its images and audio, and return its labels if it has any of those."""
    prompt = prompt_for(model, towers, workload, example)
    if not prompt.features:
        example.kwargs["input_ids"] = _tokens(model, workload, example)
        return None
    shape = (workload.micro_batch, _length(model, workload, example, least_length(prompt.spans)))
    for features in prompt.features:
        example.kwargs |= features.batch(workload.micro_batch, model.dtype)
    tokens, labels = token_inputs(model.config, forward_parameters(model), example.kwargs, prompt.spans, shape)
    example.kwargs = tokens | example.kwargs
    return labels


def _add_separate_inputs(model: Any, main: str, towers: Towers, workload: Workload, example: Example) -> None:
    """Add the inputs of a model that has one modality, or a tower for each, like CLIP."""
    accepted, batch = forward_parameters(model), workload.micro_batch
    config = getattr(model.config, "encoder", None) or model.config
    if "input_ids" in accepted:
        example.kwargs["input_ids"] = _text(model, config, workload, example)
    try:
        if _PATCH_ARGUMENTS & accepted.keys() and (main != "input_ids" or towers.takes("image")):
            side = example.resolved["image"] = workload.image or own_side(model) or USUAL_SIDE
            _add_features(model, towers.images(side), batch, example)
        elif main.startswith("pixel_values") or towers.takes("image"):
            name = main if main.startswith("pixel_values") else "pixel_values"
            example.kwargs[name] = _pixels(model, config, workload, example).to(model.dtype)
        if main == "input_values" and hasattr(config, "num_mel_bins") and hasattr(config, "time_stride"):
            example.kwargs[main] = unknown(batch, config.max_length, config.num_mel_bins).to(model.dtype)  # fixed size
        elif towers.takes("audio"):
            _add_features(model, _speech(model, towers, workload, example), batch, example)
    except UnknownForm as error:
        raise ModelError(f"{error}. Give its inputs with --input SHAPE[:DTYPE], or from a factory.") from error
    example.kwargs = {name: example.kwargs[name] for name in sorted(example.kwargs, key=lambda name: name != main)}
    if not (example.kwargs or required_inputs(model, {}, batch)):
        raise ModelError(f"The shape of {main} for {workload.model} is not known. Give it with --input SHAPE[:DTYPE].")


def _add_features(model: Any, features: Features, batch: int, example: Example) -> None:
    example.kwargs |= features.batch(batch, model.dtype)
    example.assumptions += features.assumptions
    example.warnings += features.warnings


def _speech(model: Any, towers: Towers, workload: Workload, example: Example) -> Features:
    window = window_seconds(model)
    seconds = example.resolved["audio"] = float(workload.audio or window or USUAL_SECONDS)
    if workload.audio == 0:
        raise WorkloadError(f"{workload.model} cannot run without audio. Drop --audio 0.")
    if window and seconds > window:
        raise WorkloadError(f"{workload.model} takes at most {window:g} s at once. Lower --audio, and raise --batch.")
    if not window:
        example.assumptions.append(f"Each sample is {seconds:g} s of audio; --audio gives another length")
    return towers.audio(seconds)


def _text(model: Any, config: Any, workload: Workload, example: Example) -> Tensor:
    tokens, batch = _tokens(model, workload, example), workload.micro_batch
    if codebooks := setting(config, "num_codebooks"):  # audio tokens come in one row for each codebook
        return filled((batch * codebooks, tokens.shape[1]), ordinary_token(model.config))
    if type(model).__name__.endswith("MultipleChoice"):
        example.assumptions.append(f"Each question has {_CHOICES} choices")
        return filled((batch, _CHOICES, tokens.shape[1]), ordinary_token(model.config))
    return tokens


def _length(model: Any, workload: Workload, example: Example, least: int = 1) -> int:
    """Return --seq, or else a default that has room for text beside `least` tokens."""
    if "seq" not in example.resolved:
        context, after_prompt = context_length(model), example.resolved.get("new_tokens", 0)
        if after_prompt and getattr(model.config, "is_encoder_decoder", False):
            context, after_prompt = contexts_of(model).prompt, 0
        usual = max(MAX_DEFAULT_SEQ, least + _LEAST_DEFAULT_TEXT)
        length = workload.seq or max(least, min(context - after_prompt if context else usual, usual))
        if context and length + after_prompt > context:
            example.warnings.append(f"{length + after_prompt} tokens are more than the model's context of {context}")
        example.resolved["seq"] = length
    return int(example.resolved["seq"])


def _tokens(model: Any, workload: Workload, example: Example) -> Tensor:
    length = _length(model, workload, example)
    content: Any = ordinary_token(model.config)
    end = setting(model.config, "eos_token_id")
    if getattr(model.config, "is_encoder_decoder", False) and isinstance(end, int):  # heads read the state at the end
        content = torch.full((length,), content, dtype=torch.int32, device="cpu")
        content[-1] = end
    return filled((workload.micro_batch, length), content)


def _padding_mask(tokens: Tensor) -> Tensor:
    """Return a mask that hides each row's last token, since transformers drops a mask that hides nothing."""
    length = tokens.shape[-1]
    return filled(tokens.shape, torch.arange(length, device="cpu") < max(length - 1, 1))


def _pixels(model: Any, config: Any, workload: Workload, example: Example) -> Tensor:
    config = getattr(config, "vision_config", None) or config
    size = workload.image or setting(config, "image_size", default=DEFAULT_IMAGE_SIDE)
    height, width = (size, size) if isinstance(size, int) else size
    example.resolved["image"] = height if height == width else None
    frames = setting(config, "num_frames", "frames_per_clip")
    if not frames and model.main_input_name == "pixel_values_videos":
        frames = _VIDEO_FRAMES
        example.assumptions.append(f"Each video has {frames} frames; --input gives another shape")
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
        labels = {"labels": filled((batch, _TRANSCRIPT_TOKENS), ordinary_token(config))}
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
    if tokens.dim() == 3:  # a row for each channel of audio tokens
        return {"labels": filled((batch * tokens.shape[2], tokens.shape[1]), 1)}
    if codebooks := setting(config, "num_codebooks"):
        return {"labels": filled((batch, tokens.shape[1], codebooks), ordinary_token(config))}
    sentence_labels = [name for name in ("next_sentence_label", "sentence_order_label") if name in accepted]
    return {"labels": tokens} | {name: filled((batch,), 0) for name in sentence_labels}
