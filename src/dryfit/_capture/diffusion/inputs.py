"""A denoiser's arguments, made by their names in its signature and from the sizes in its config."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dryfit._capture.diffusion.batch import Batch
from dryfit._capture.diffusion.sizes import is_video_model
from dryfit._capture.examples import filled, unknown

TEXT_ARGUMENTS = ("encoder_hidden_states", "cap_feats", "text_bth")
# The first of these that a config has is the width of the prompt's embeddings.
_TEXT_WIDTHS = (
    *("caption_channels", "joint_attention_dim", "text_embed_dim", "text_dim", "cap_feat_dim", "context_in_dim"),
    *("text_in_dim", "in_text_dim", "text_hidden_dim", "cross_attention_dim"),
)
_POOLED_WIDTHS = ("pooled_projection_dim", "in_text_dim2", "text_emb_dim")
_LIST_ANNOTATIONS = ("list[", "typing.list[")
_SIZE_CONDITIONS = 6  # Stable Diffusion XL's: the original size, the crop's corner and the target size
# These are the pipelines' own figures.
_GLYPH_TOKENS = 256
_CLIP_IMAGE_TOKENS, _SIGLIP_TOKENS = 257, 729
_FRAMES_PER_SECOND = 24
_LARGEST_GRID = 384


def arguments_for(given: Batch) -> dict[str, Any]:
    """Return every argument that has a rule. One with no rule and no default is an error."""
    if not given.accepted:
        raise given.not_known("the inputs")
    first, *others = given.accepted
    values = {first: given.sample} | {name: _RULES[name](given) for name in others if name in _RULES}
    values = {name: value for name, value in values.items() if value is not None}
    if missing := [name for name in given.required if name not in values]:
        raise given.not_known(", ".join(missing))
    lists = [name for name in values if str(given.accepted[name].annotation).lower().startswith(_LIST_ANNOTATIONS)]
    return values | {name: list(values[name]) for name in lists}


def _text(given: Batch) -> Any:
    is_projected = str(given.stated("encoder_hid_dim_type", default="text")).startswith("text")
    width = (is_projected and given.stated("encoder_hid_dim")) or given.stated(*_TEXT_WIDTHS)
    if given.stated("use_crossattn_projection"):
        width = given.stated("crossattn_proj_in_channels")
    width = width[0] if isinstance(width, list | tuple) else width
    layers = filter(None, [given.stated("num_text_layers")])  # of the text encoder, where several are read
    text = given.floats(given.text_tokens, *layers, width)
    is_for_each_frame = given.stated("motion_max_seq_length")
    return unknown(given.rows * given.grid[0], *text.shape[1:]) if is_for_each_frame else text


def _text_mask(given: Batch) -> Tensor | None:
    """Stable Diffusion's U-Nets and Latte are given no mask, and other denoisers mostly are."""
    return None if given.stated("mid_block_type", "video_length") else given.ones(given.text_tokens)


def _t5_text(given: Batch) -> Any:
    if given.stated("llama_layers"):
        return given.floats(given.text_tokens, given.stated("caption_channels")[0])
    return given.floats(given.stated("text_len_t5"), given.stated("cross_attention_dim_t5"))


def _llama_text(given: Batch) -> Tensor:
    layers = max(given.stated("llama_layers")) + 1
    return unknown(layers, given.rows, given.text_tokens, given.stated("caption_channels")[-1])


def _audio_frames(given: Batch) -> int | None:
    if not (rate := given.stated("audio_sampling_rate")):
        return None
    per_second = rate / given.stated("audio_hop_length") / given.stated("audio_scale_factor")
    return max(1, round((given.sizes.frames or 1) / _FRAMES_PER_SECOND * float(per_second)))


def _image_embeds(given: Batch) -> Any:
    width = given.stated("image_embed_dim")
    return width and filled((given.rows, _SIGLIP_TOKENS, width), 1, torch.float32)


def _timestep(given: Batch) -> Tensor:
    if "r_timestep" in given.accepted:  # each frame has its own
        return given.ones(given.grid[0], dtype=torch.float32)
    return given.ones(dtype=torch.int64 if given.stated("time_embedding_type") == "learned" else torch.float32)


def _class_labels(given: Batch) -> Any:
    kind = given.stated("class_embed_type")
    if kind in ("projection", "simple_projection"):
        return given.floats(given.stated("projection_class_embeddings_input_dim"))
    if kind == "identity":
        return given.floats(given.model.time_embedding.linear_2.out_features)
    has_classes = kind or given.stated("num_class_embeds") or given.stated("norm_type") == "ada_norm_zero"
    return filled((given.rows,), 0) if has_classes else None


def _added_conditions(given: Batch) -> dict[str, Any] | None:
    if given.stated("norm_type") == "ada_norm_single":
        return {"resolution": given.floats(2), "aspect_ratio": given.floats(1)}
    if given.stated("addition_embed_type") == "text_time":
        # Only the sum of the two widths shapes the work, so a refiner's five conditions need no rule.
        total, each = given.stated("projection_class_embeddings_input_dim"), given.stated("addition_time_embed_dim")
        count = min(_SIZE_CONDITIONS, (total - 1) // each)
        return {"text_embeds": given.floats(total - count * each), "time_ids": given.floats(count)}
    if "image" in f"{given.stated('addition_embed_type')} {given.stated('encoder_hid_dim_type')}":
        width = given.stated(
            "cross_attention_dim" if given.stated("encoder_hid_dim_type") == "text_image_proj" else "encoder_hid_dim"
        )
        return {"image_embeds": given.floats(width), "text_embeds": given.floats(width)}
    return None


def _positions(given: Batch, count: int) -> Tensor | None:
    axes = len(given.stated("axes_dims_rope", default=range(3)))
    return filled((count, axes), 0, torch.float32) if given.is_sequence else None


def _rows_and_columns(given: Batch) -> list[Tensor]:
    return [filled((size // patch,), 0) for size, patch in zip(given.grid, given.stated("patch_size"), strict=True)]


def _rotary_table(given: Batch) -> Any:
    """Return the rotary embedding of a denoiser that leaves it to its pipeline, or None if it makes its own."""
    if "image_rotary_emb" in given.required:  # complex numbers, for the largest picture
        return filled((_LARGEST_GRID, _LARGEST_GRID, given.model.head_dim // 2), 0, torch.complex64)
    if given.stated("use_rotary_positional_embeddings"):
        shape = given.patches // given.stated("patch_size_t", default=1), given.stated("attention_head_dim")
    elif given.stated("cross_attention_dim_t5"):
        shape = given.patches, given.stated("attention_head_dim")
    else:
        return None
    return unknown(*shape), unknown(*shape)


def _control(given: Batch) -> Any:
    """A ControlNet with a stem of its own takes the picture, and any other its latents."""
    if hasattr(given.model, "controlnet_cond_embedding") or getattr(given.model, "input_hint_block", None) is not None:
        stem = getattr(given.model, "controlnet_cond_embedding", None) or given.model.input_hint_block
        strides = [layer.stride[0] for layer in stem.modules() if isinstance(layer, nn.Conv2d)]
        fold = 2 if given.is_sequence else 1
        sides = (side * fold * math.prod(strides) for side in given.grid[1:])
        frames = [given.grid[0]] if is_video_model(given.model) else []
        return given.floats(given.stated("conditioning_channels", default=3), *frames, *sides)
    extra, shape = (
        given.stated("extra_conditioning_channels", "extra_condition_channels", default=0),
        list(given.sample.shape),
    )
    shape[-1 if given.is_sequence else 1] += extra
    return unknown(*shape)


def _zeros(given: Batch, *shape: int) -> Tensor:
    return filled((given.rows, *shape), 0)


# The rules, by the names that an argument goes by. A rule returns None to leave its argument out.
_RULES_BY_NAMES: dict[str, Callable[[Batch], Any]] = {
    "timestep timesteps t timestep_ratio r_timestep": _timestep,
    "timestep_r": lambda given: given.if_stated("use_meanflow", _timestep(given)),
    "sigma": lambda given: given.if_stated("cross_attn_mod", _timestep(given)),
    "guidance": lambda given: given.if_stated("guidance_embeds", _timestep(given)),
    "timestep_cond": lambda given: given.floats(given.stated("time_cond_proj_dim")),
    "ofs": lambda given: given.if_stated("ofs_embed_dim", unknown(1)),
    # The prompt
    " ".join(TEXT_ARGUMENTS): _text,
    "encoder_attention_mask encoder_hidden_states_mask encoder_mask text_embedding_mask": _text_mask,
    "text_lens": lambda given: filled((given.rows,), given.text_tokens),
    "pooled_projections pooled_embeds": lambda given: given.floats(given.stated(*_POOLED_WIDTHS)),
    "clip_text_pooled": lambda given: given.floats(1, given.stated("clip_text_pooled_in_channels")),
    "encoder_hidden_states_t5": _t5_text,
    "encoder_hidden_states_llama3": _llama_text,
    "text_embedding_mask_t5": lambda given: given.ones(given.stated("text_len_t5")),
    "encoder_hidden_states_2": lambda given: given.floats(_GLYPH_TOKENS, given.stated("text_embed_2_dim")),
    "encoder_attention_mask_2": lambda given: given.if_stated("text_embed_2_dim", given.ones(_GLYPH_TOKENS)),
    # Other conditions
    "class_labels": _class_labels,
    "added_cond_kwargs": _added_conditions,
    "original_size target_size crop_coords": lambda given: given.floats(2),
    "added_time_ids": lambda given: given.floats(3),
    "image_meta_size": lambda given: given.floats(_SIZE_CONDITIONS),
    "style": _zeros,
    "encoder_hidden_states_image": lambda given: given.floats(_CLIP_IMAGE_TOKENS, given.stated("image_dim")),
    "image_embeds": _image_embeds,
    "prior_token_id": lambda given: _zeros(given, given.patches),
    "prior_token_drop": lambda given: filled((given.rows, given.patches), False, torch.bool),
    "controlnet_cond": _control,
    "conditioning_mask": lambda given: given.floats(1, *_control(given).shape[2:]),
    "cross_attention_kwargs": lambda _: {},
    "control_hidden_states": lambda given: given.floats(given.stated("vace_in_channels"), *given.grid),
    "audio_hidden_states": lambda given: given.floats(_audio_frames(given), given.stated("audio_in_channels")),
    "audio_encoder_hidden_states": lambda given: given.floats(
        given.text_tokens,
        given.stated("caption_channels" if given.stated("use_prompt_embeddings") else "audio_cross_attention_dim"),
    ),
    "audio_num_frames": _audio_frames,
    # Where the patches and the tokens lie
    "img_ids": lambda given: _positions(given, given.patches),
    "txt_ids": lambda given: _positions(given, given.text_tokens),
    "position_ids": lambda given: _positions(given, given.text_tokens + given.patches),
    "img_shapes": lambda given: [[given.grid]] * given.rows,
    "visual_rope_pos": _rows_and_columns,
    "text_rope_pos": lambda given: filled((given.text_tokens,), 0),
    "image_rotary_emb": _rotary_table,
    "num_frames": lambda given: given.grid[0],
    "height": lambda given: given.grid[1],
    "width": lambda given: given.grid[2],
    "padding_mask": lambda given: given.if_stated("concat_padding_mask", unknown(1, 1, *given.grid[1:])),
}
_RULES = {name: rule for names, rule in _RULES_BY_NAMES.items() for name in names.split()}
