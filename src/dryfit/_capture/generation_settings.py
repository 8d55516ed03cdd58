"""Reads how a model generates from its generation config, and sets aside what dryfit cannot run."""

import copy
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from dryfit._base.errors import ModelError, summarize
from dryfit._workload.workload import OPTIONS

GENERATION_CONFIG = "generation_config.json"
MAX_SEQUENCES = 1024  # for one prompt
# Each of these needs code from the Hub, a tokenizer or a second pass, or makes a step's size depend on the tokens.
# The value turns it off.
_NOT_RUN = {
    **dict.fromkeys(("penalty_alpha", "dola_layers", "constraints", "force_words_ids", "low_memory")),
    **dict.fromkeys(("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp", "token_healing")),
    "num_beam_groups": 1,
    "diversity_penalty": 0.0,
    "guidance_scale": 1,
}
_EARLY_ENDS = ("stop_strings", "max_time")
# Caches that are estimated as the plain one that they save memory over.
_PLAIN_CACHES = ("offloaded", "quantized", "paged")
_PLAIN_CACHES_OF_FIXED_SIZE = ("offloaded_static", "offloaded_hybrid", "offloaded_hybrid_chunked")
_GROWING_CACHES = (None, "dynamic", "dynamic_full", "hybrid", *_PLAIN_CACHES)


def load_generation_config(name: str, settings: Mapping[str, Any], own_file: Mapping[str, Any] | None) -> Any:
    """Return what `from_pretrained` would give the model: its own file, or else the same keys in config.json."""
    from transformers import GenerationConfig

    try:
        if own_file is None:
            config = GenerationConfig.from_model_config(copy.deepcopy(dict(settings)))
        else:
            config = GenerationConfig.from_dict(copy.deepcopy(dict(own_file)))
        for key in ("num_beams", "num_return_sequences"):
            count = getattr(config, key)
            if count is not None and not (type(count) is int and 1 <= count <= MAX_SEQUENCES):
                raise ValueError(f"{key} is {count!r}, and must be 1 to {MAX_SEQUENCES:,}")
        if config.max_new_tokens is not None:
            OPTIONS["new_tokens"].validated(config.max_new_tokens)
    except Exception as error:  # transformers checks few of the values, and fails wherever it meets a wrong one
        file = "config.json" if own_file is None else GENERATION_CONFIG
        raise ModelError(f"The {file} of {name} cannot be used ({summarize(error)}). Correct it.") from error
    return config


@contextmanager
def naming_faulty_settings(name: str) -> Iterator[None]:
    """Blame the generation config for a value that transformers checks only as it begins to generate."""
    try:
        yield
    except (ValueError, TypeError) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        if not (frame.filename.endswith("logits_process.py") or frame.name == "_get_logits_processor"):
            raise
        raise ModelError(
            f"The generation settings of {name} cannot be used ({summarize(error)}). Correct its {GENERATION_CONFIG}."
        ) from error


def stated_new_tokens(model: Any) -> int | None:
    count = getattr(getattr(model, "generation_config", None), "max_new_tokens", None)
    return int(count) if count else None


def has_fixed_cache(config: Any) -> bool:
    return config.cache_implementation not in _GROWING_CACHES and config.use_cache is not False


def generation_options(config: Any, new_tokens: int) -> dict[str, Any]:
    """Return the `generate` options that make exactly this many tokens, in the way that the config says."""
    options: dict[str, Any] = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens, **_turned_off(config)}
    options |= {name: None for name in _EARLY_ENDS if getattr(config, name, None) is not None}
    if config.decoder_start_token_id is None and config.bos_token_id is None:
        options["decoder_start_token_id"] = 0  # an encoder-decoder's caller must give one, and any costs the same
    return options | ({"disable_compile": True} if has_fixed_cache(config) else {})


def _turned_off(config: Any) -> dict[str, Any]:
    options = {name: off for name, off in _NOT_RUN.items() if getattr(config, name, None) not in (None, False, off)}
    if config.cache_implementation in _PLAIN_CACHES:
        options["cache_implementation"] = None
    elif config.cache_implementation in _PLAIN_CACHES_OF_FIXED_SIZE:
        options["cache_implementation"] = "static"
    return options


def generation_notes(config: Any) -> tuple[list[str], list[str]]:
    """Return an assumption that names the settings that were followed, and a warning of those that were not."""
    off = _turned_off(config)
    usual = {"num_beams": 1, "num_return_sequences": 1, "do_sample": False, "use_cache": True}
    usual |= dict.fromkeys(("cache_implementation", "prefill_chunk_size", "max_cache_len"))  # type: ignore[arg-type]
    known = vars(type(config)())  # an older transformers keeps the settings that it lacks, and ignores them
    followed = [
        f"{name}={value}"
        for name, default in usual.items()
        if name in known and name not in off and (value := getattr(config, name, None)) not in (None, default)
    ]
    assumptions = [f"Generation follows the model's own settings: {', '.join(followed)}"] if followed else []
    if has_fixed_cache(config):
        assumptions.append("With a static cache transformers compiles decoding; it is eager here unless --compile")
    ignored = ", ".join(f"{name}={getattr(config, name)}" for name in off)
    return assumptions, [f"The model's generation config has {ignored}, which the figures leave out"] if off else []
