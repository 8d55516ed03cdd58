"""Shrinks the default config of any model type, with the configs nested in it."""

import copy
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import transformers

Settings = dict[str, Any]

VOCABULARY = 1024
INNER_WIDTH = 64
EXPERTS = 8

_WIDTHS = ("hidden_size", "d_model", "n_embd", "embed_dim", "dim", "emb_dim")
_HEADS = re.compile(r"(num_|n_|(en|de)coder_(num_)?)(attention_)?heads?")
_KEY_VALUE_HEADS = re.compile(r".*(key_value|kv)_heads")
_IS_WIDTH = re.compile(
    r"(?!.*(head|image|vocab|position|window|chunk|codebook)).*(size|dims?|d_model|n_embd|width)"
    r"|.*_(out|conv)_channels?"
)
_INNER = re.compile(r".*(intermediate_size|intermediate_dim|ffn_dim|ffn_hidden_size|d_ff|dff|d_inner|mlp_dim)(_mlp)?")
_DEPTH = re.compile(r"(num_|n_)?((en|de)coder_|conf_)?(num_)?(hidden_)?layers?|depth")
_EXPERTS = re.compile(r"(moe_)?(num_|n_)(local_|routed_)?experts")
_CHOSEN_EXPERTS = re.compile(r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts")
_TOKEN = re.compile(r".*(token_ids?|token_index|_id)")
_LAYER_NUMBERS = re.compile(r".*(_layers?|_indexes|_indices|layer_ids|layers_ids|layer_idx)")
_TOWERS = ("vision_config", "audio_config")
_STATE_HEADS = (("num_heads", "head_dim"), ("mamba_n_heads", "mamba_d_head"))

# The types that have no default, since they are put together from others.
_TEXT = {"model_type": "bert"}
_DECODER = _TEXT | {"is_decoder": True, "add_cross_attention": True}
_MUSIC = {"text_encoder": {"model_type": "t5"}, "audio_encoder": {"model_type": "encodec"}, "decoder": {}}
_PARTS: dict[str, Settings] = {
    "encoder-decoder": {"encoder": _TEXT, "decoder": _DECODER},
    "vision-encoder-decoder": {"encoder": {"model_type": "vit"}, "decoder": _DECODER},
    "speech-encoder-decoder": {"encoder": {"model_type": "wav2vec2"}, "decoder": _DECODER},
    "vision-text-dual-encoder": {"vision_config": {"model_type": "vit"}, "text_config": _TEXT},
    "musicgen": _MUSIC,
    "musicgen_melody": _MUSIC,
}


def tiny_settings(model_type: str) -> Iterator[tuple[str, Settings]]:
    """Yield ever less shrunken settings, each with its name, since a model may count on its depth or its width."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    default, seen = config_class(**copy.deepcopy(_PARTS.get(model_type, {}))).to_dict(), []
    if towers := {name: {} for name in _TOWERS if default.get(name, True) is None}:
        default = config_class(**towers).to_dict()
    for name, steps in {
        "narrow and shallow": (_shorter, _fill_gaps, _fewer_entries, _narrower, _shallower, _match_outputs),
        "narrow text and shallow": (_shorter, _fill_gaps, _fewer_entries, _narrower_text, _shallower),
        "narrow": (_fill_gaps, _fewer_entries, _narrower),
        "shallow": (_fill_gaps, _fewer_entries, _shallower),
        "with every token": (_fill_gaps, _narrower, _shallower),
        "default": (),
    }.items():
        settings = copy.deepcopy(default)
        for step in steps:
            step(list(_nested(settings)))
        if settings not in seen:
            seen.append(copy.deepcopy(settings))
            yield name, settings


def _nested(settings: Settings) -> Iterator[Settings]:
    if all(isinstance(key, str) for key in settings):
        yield settings
    for value in settings.values():
        if isinstance(value, dict):
            yield from _nested(value)


def _numbers(part: Settings, pattern: re.Pattern[str]) -> dict[str, int]:
    return {key: value for key, value in part.items() if type(value) is int and pattern.fullmatch(key)}


def _fill_gaps(parts: list[Settings]) -> None:
    """Set what a default config leaves for its checkpoints to say, or has wrong."""
    for part in parts:
        text, vision = part.get("text_config") or {}, part.get("vision_config") or {}
        if "spatial_merge_size" in vision and "hidden_size" in text:  # such a tower ends at the text's width
            vision |= {"hidden_size": text["hidden_size"]} if "embed_dim" in vision else {}
            vision |= {"out_hidden_size": text["hidden_size"]} if "out_hidden_size" in vision else {}
        if "mm_tokens_per_image" in part and "image_size" in vision:
            part["mm_tokens_per_image"] = (vision["image_size"] // vision["patch_size"] // 2) ** 2
        if "scale_factor" in part and "image_size" in vision:
            vision["image_size"] = 4 * part["scale_factor"] * vision["patch_size"]
        if "mamba_n_heads" in part and part.get("attn_layer_indices", 1) is None:
            part["attn_layer_indices"] = [1]
        if re.fullmatch("glm(4v|4v_moe|_image)_text", part.get("model_type", "")):
            part |= {"head_dim": 128, "partial_rotary_factor": 0.5}
            part["rope_parameters"]["partial_rotary_factor"] = 0.5
        if "position_id_per_seconds" in part:
            part.setdefault("vision_start_token_id", 9)
        if part.get("languages"):
            part["default_language"] = part["languages"][0]
        for key in [key for key, value in part.items() if value is None]:
            if _CHOSEN_EXPERTS.fullmatch(key) and any(_numbers(part, _EXPERTS).values()):
                part[key] = 2
            elif key in ("n_routed_experts", "n_shared_experts"):
                part |= {key: 4, "num_experts_per_tok": 2}
            elif key in ("prediction_length", "context_length") and "lags_sequence" in part:
                part[key] = 32
            elif key == "head_dim" and part.get("hidden_size") and part.get("num_attention_heads"):
                part[key] = part["hidden_size"] // part["num_attention_heads"]
            elif key == "vocabulary_map":
                part[key] = {"<image>": 10, "IMGIMGAZ": 11}
            elif key in ("image_token_index", "image_token_id", "audio_token_id", "video_token_id"):
                part[key] = 10 + "iav".index(key[0])


def _fewer_entries(parts: list[Settings]) -> None:
    """Shrink vocabularies and experts. Special tokens stay distinct."""
    tokens: dict[int, int] = {}

    def small(token: Any) -> Any:
        if isinstance(token, list):
            return [small(each) for each in token]
        is_high = type(token) is int and token >= VOCABULARY // 2
        return tokens.setdefault(token, VOCABULARY - 1 - len(tokens)) if is_high else token

    for part in parts:
        part |= {key: small(value) for key, value in part.items() if _TOKEN.fullmatch(key)}
        part |= {key: min(size, VOCABULARY) for key, size in _numbers(part, re.compile(".*vocab_size.*")).items()}
        if any(count > EXPERTS for count in _numbers(part, _EXPERTS).values()):
            part |= dict.fromkeys(_numbers(part, _EXPERTS), EXPERTS)
            part |= {key: min(count, 2) for key, count in _numbers(part, _CHOSEN_EXPERTS).items()}
            part |= {key: 1 for key in part if re.fullmatch("n_groups?|topk_group|num_expert_groups?", key)}


def _narrower(parts: list[Settings], *, only_text: bool = False) -> None:
    """Keep two heads of their own size. Widths that were equal, in any of the parts, stay equal."""
    widths: dict[int, int] = {}
    for part in [part for part in parts if "vocab_size" in part or not only_text]:
        part |= {key: min(size, INNER_WIDTH) for key, size in _numbers(part, _INNER).items()}
        part |= {
            key: [INNER_WIDTH] * len(own) for key, own in part.items() if _INNER.fullmatch(key) and type(own) is list
        }
        part |= dict.fromkeys(_numbers(part, re.compile("(linear|index)_(num|n)_.*heads")), 2)
        heads = _numbers(part, _HEADS)
        width = next((part[key] for key in _WIDTHS if type(part.get(key)) is int), None)
        if not heads or not width or (count := max(heads.values())) <= 2:
            continue
        head_size = part.get("head_dim") or width // count
        if type(head_size) is int:
            narrow = widths.setdefault(width, min(width, 2 * head_size))
            kept = 2 if narrow == 2 * head_size else 1
            part |= dict.fromkeys(heads, kept)
            part |= {key: kept if own >= count else 1 for key, own in _numbers(part, _KEY_VALUE_HEADS).items()}
    for part in (part for part in parts if "architecture" not in part):  # timm's have their own widths
        part |= {key: widths.get(size, size) for key, size in _numbers(part, _IS_WIDTH).items()}
        for count, size in _STATE_HEADS:
            if (expand := part.get("expand") or part.get("mamba_expand")) and {count, size} <= part.keys():
                inner = part.get("mamba_d_ssm") or int(expand * part["hidden_size"])
                part |= {count: 2, size: inner // 2} | {key: 1 for key in part if key.endswith("groups")}


_narrower_text = partial(_narrower, only_text=True)


def _shorter(parts: list[Settings]) -> None:
    """Shorten the default sequence and shrink the default image, where no other setting depends on them."""
    has_tiles = any("image_grid_pinpoints" in part for part in parts)
    for part in parts:
        if "rope_parameters" in part and "vocab_size" in part and parts[0].keys() & _TOWERS:
            part["max_position_embeddings"] = 256
        side, patch = part.get("image_size"), part.get("patch_size")
        if type(side) is type(patch) is int and patch >= 14 and not has_tiles and "window_size" not in part:
            part["image_size"] = min(side, 12 * patch)


def _shallower(parts: list[Settings]) -> None:
    """Keep the first layers, and enough of them to have one of each kind."""
    for part in parts:
        for key, depth in _numbers(part, _DEPTH).items():
            lists = {name: value for name, value in part.items() if isinstance(value, list) and len(value) == depth}
            kinds = [value for value in lists.values() if len(set(map(str, value))) <= 4]
            firsts = [value.index(kind) for value in kinds for kind in value]
            dense = part.get("first_k_dense_replace") or 0
            kept = min(depth, max(1, dense, *firsts) + 1)
            if kept == depth:
                continue
            part |= {key: kept} | {name: value[:kept] for name, value in lists.items()}
            part |= {name: 0 for name in part if name == "num_kv_shared_layers"}
            if isinstance(layers := part.get("per_layer_config"), dict):
                part["per_layer_config"] = {index: own for index, own in layers.items() if int(index) < kept}
            for name, value in part.items():
                if name not in lists and _LAYER_NUMBERS.fullmatch(name) and isinstance(value, list):
                    part[name] = sorted({min(n, kept - 1) for n in value if type(n) is int}) or value


def _match_outputs(parts: list[Settings]) -> None:
    """Restore the sizes that follow from a tower's width: of layers that it joins, or of pixels that it shuffles."""
    for part in parts:
        if "intermediate_layers_indices" in part:
            part["vision_output_dim"] = part["hidden_size"] * (len(part["intermediate_layers_indices"]) + 1)
            part["num_global_layers"] = 1
        elif "pixel_shuffle_ratio" in part and "projector_output_dim" in part:
            part["intermediate_size"] = int(part["hidden_size"] / part["pixel_shuffle_ratio"] ** 2)
            part["vision_output_dim"] = part["projector_output_dim"]
