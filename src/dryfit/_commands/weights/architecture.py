"""Derives the list of a model's weights from its transformers or MLC config."""

import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, model_validator

from dryfit._base.errors import ModelError
from dryfit._commands.weights.configs import TokenIds
from dryfit._commands.weights.weight import Weight, WeightPart
from dryfit._transform.cache_families import FAMILIES, HEAD, Entry, Family

_KEEP_NAMES_ADVICE = "`dryfit weights pack --keep-names` writes a plain cache of any model, which MLC does not run."
_Size = Annotated[int, Field(ge=1, le=2**24)]
_HeadSize = Annotated[int, Field(ge=1, le=2**16)]
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]

# The field of `Architecture` that each key of a config sets. Of two keys the later wins, as in transformers.
_COMMON_KEYS = {
    **{key: key for key in ("model_type", "vocab_size", "hidden_size", "bos_token_id", "eos_token_id", "pad_token_id")},
    "num_hidden_layers": "layers",
    "num_attention_heads": "heads",
    "max_position_embeddings": "positions",
    "tie_word_embeddings": "tied",
}
_GPT_KEYS = {
    "n_embd": "hidden_size",
    "n_layer": "layers",
    "n_head": "heads",
    "n_positions": "positions",
    "n_inner": "inner_size",
    "layer_norm_epsilon": "norm_epsilon",
    "scale_attn_by_inverse_layer_idx": "scales_by_layer",
    **_COMMON_KEYS,
}
_LLAMA_KEYS = {
    "intermediate_size": "inner_size",
    "num_key_value_heads": "stated_key_heads",
    "head_dim": "head_dim",
    "rms_norm_eps": "norm_epsilon",
    "hidden_act": "activation",
    "rope_theta": "rope_theta",
    "rope_parameters": "rope",
    "rope_scaling": "rope",  # as transformers 4 called it
    **_COMMON_KEYS,
}


class UnsupportedModel(ModelError):
    """The config describes a model that MLC does not implement, though it may be valid."""


class _Rope(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)

    rope_type: str = Field(default="default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: _Positive | None = None
    factor: _Positive | None = None
    low_freq_factor: _Positive | None = None
    high_freq_factor: _Positive | None = None
    original_max_position_embeddings: _Size | None = None

    @model_validator(mode="after")
    def _check_factors(self) -> "_Rope":
        if self.rope_type == "llama3" and None in (self.factor, self.low_freq_factor, self.high_freq_factor):
            raise ValueError("llama3 needs factor, low_freq_factor and high_freq_factor")
        return self


class Architecture(BaseModel):
    """A model's validated sizes and settings, under names that all families share."""

    model_config = ConfigDict(strict=True)

    model_type: str
    hidden_size: int = Field(ge=1, le=2**20)
    layers: int = Field(ge=1, le=4096)
    heads: _HeadSize
    stated_key_heads: _HeadSize | None = None
    head_dim: _HeadSize | None = None
    inner_size: _Size | None = None
    vocab_size: _Size
    positions: int = Field(ge=1, le=2**31)
    tied: bool
    norm_epsilon: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    activation: str = "silu"
    scales_by_layer: bool = False
    rope_theta: _Positive | None = None
    rope: _Rope = _Rope()
    bos_token_id: TokenIds = []
    eos_token_id: TokenIds = []
    pad_token_id: TokenIds = []

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def key_heads(self) -> int:
        return 1 if self.family.required.get("multi_query") else self.stated_key_heads or self.heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.heads

    @property
    def query_size(self) -> int:
        return self.heads * self.head_size

    @property
    def key_size(self) -> int:
        return self.key_heads * self.head_size

    @property
    def qkv_size(self) -> int:
        return self.query_size + 2 * self.key_size

    @property
    def mlp_size(self) -> int:
        return self.inner_size or 4 * self.hidden_size

    @property
    def rope_base(self) -> float:
        return self.rope.rope_theta or self.rope_theta or 10000.0

    @property
    def rope_scaling(self) -> dict[str, Any] | None:
        """The rope scaling settings, in the form that transformers 4 and MLC use."""
        stated = self.rope.model_dump(exclude={"rope_theta"}, exclude_none=True)
        return (
            None if self.rope.rope_type == "default" else {"original_max_position_embeddings": self.positions} | stated
        )

    @property
    def token_table(self) -> str:
        return self.family.prefix + self.family.embeddings[0].name

    def weights(self, *, legacy: bool = False) -> list[Weight]:
        """Return the weights in the order that MLC's converter stores them."""
        family, weights = self.family, list(self._in_module_order())
        if not legacy:  # the checkpoint's sorted names; a tied head comes just before the table that it copies
            return sorted(weights, key=lambda weight: (min(weight.parts).name, weight.name != HEAD))
        weights = [replace(w, kind="plain") if w.name in family.legacy_plain else w for w in weights]
        return sorted(weights, key=lambda weight: family.legacy_plain_first and weight.kind != "plain")

    def _in_module_order(self) -> Iterator[Weight]:
        family = self.family
        yield from (self._weight(family.prefix, entry) for entry in family.embeddings)
        for layer in range(self.layers):
            yield from (self._weight(f"{family.prefix}{family.blocks}.{layer}.", entry) for entry in family.block)
        yield from (self._weight(family.prefix, entry) for entry in family.final_norm)
        if family.copies_tied_head or not self.tied:
            source = WeightPart(self.token_table if self.tied else HEAD, (self.vocab_size, self.hidden_size))
            yield Weight(HEAD, "linear", (source,))

    def _weight(self, prefix: str, entry: Entry) -> Weight:
        columns = (getattr(self, entry.columns),) if entry.columns else ()
        parts = tuple(WeightPart(prefix + name, (getattr(self, rows), *columns)) for name, rows in entry.parts.items())
        is_transposed = entry.kind == "linear" and self.family.transposed_checkpoint
        return Weight(prefix + entry.name, entry.kind, parts, is_transposed)


def has_rope(family: Family) -> bool:
    """Return whether the family uses rotary embeddings, as Llama does, and not a position table, as GPT does."""
    return all("positions" not in entry.parts.values() for entry in family.embeddings)


def architecture_of(name: str, config: Mapping[str, Any]) -> Architecture:
    """Validate a config and return its architecture. `name` is the model or path to cite in errors."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        stated = reprlib.repr(model_type)
        raise UnsupportedModel(f"{name} has the model_type {stated}, not {', '.join(FAMILIES)}. {_KEEP_NAMES_ADVICE}")
    family = FAMILIES[model_type]
    architecture = _validated(name, config, family)
    obstacles = [
        f"{key} = {reprlib.repr(config[key])}"
        for key, value in family.required.items()
        if (config.get(key, value) or False) != value
    ]
    if architecture.rope.rope_type not in ("default", "llama3"):
        obstacles.append(f"rope scaling of type {architecture.rope.rope_type}")
    if obstacles:
        raise UnsupportedModel(
            f"{name} has {' and '.join(obstacles)}, which MLC's {model_type} lacks. {_KEEP_NAMES_ADVICE}"
        )
    if architecture.hidden_size % architecture.heads and not architecture.head_dim:
        raise _faulty(name, f"{architecture.heads} attention heads do not divide {architecture.hidden_size} units")
    if architecture.heads % architecture.key_heads:
        raise _faulty(name, f"{architecture.key_heads} key heads do not divide {architecture.heads} attention heads")
    return architecture


def _validated(name: str, config: Mapping[str, Any], family: Family) -> Architecture:
    fields = _LLAMA_KEYS if has_rope(family) else _GPT_KEYS
    # Configs have "rope_scaling": null beside the rope_parameters that count.
    keys = {
        field: key
        for key, field in fields.items()
        if key in config and not (field == "rope" and config[key] in (None, {}))
    }
    try:
        return Architecture.model_validate({**family.defaults, **{field: config[key] for field, key in keys.items()}})
    except ValidationError as error:
        problem = error.errors()[0]
        field, *inner = map(str, problem["loc"])
        place = ".".join([keys[field], *inner])
        raise _faulty(name, f"{place} is {reprlib.repr(problem['input'])}: {problem['msg']}") from error


def _faulty(name: str, problem: str) -> ModelError:
    file = name if name.endswith(".json") else f"The config.json of {name}"
    return ModelError(f"{file} is faulty ({problem}). Correct it.")


def ignored_settings(config: Mapping[str, Any], family: Family) -> list[str]:
    """Return a warning for each setting in the config that MLC's model ignores."""
    return [
        f"MLC's model passes over {key} = {reprlib.repr(config[key])}, so it will not compute what transformers does"
        for key, usual in family.assumed.items()
        if config.get(key, usual[0]) not in usual
    ]
