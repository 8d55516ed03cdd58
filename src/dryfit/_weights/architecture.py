"""From a config, transformers' or MLC's, to the list of a model's weights."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from dryfit._record.errors import ModelError, first_problem
from dryfit._record.weight_families import FAMILIES, HEAD, Entry, Family, Kind

Size = Annotated[int, Field(ge=1, le=2**24)]
KEEP_NAMES_ADVICE = "`dryfit weights pack --keep-names` writes a plain cache of any model, which MLC does not run."


class Part(NamedTuple):
    name: str
    shape: tuple[int, ...]  # as the runtime sees it


@dataclass(frozen=True)
class Weight:
    name: str
    kind: Kind
    parts: tuple[Part, ...]
    transposed_parts: bool = False  # the checkpoint holds them as [K, N]
    dtype: str | None = None  # only for what is no float, and is stored as it is

    @property
    def shape(self) -> tuple[int, ...]:
        first = self.parts[0].shape
        return (sum(part.shape[0] for part in self.parts), *first[1:]) if first else ()


def count_params(weights: list[Weight]) -> int:
    """With a tied head counted once."""
    return sum(math.prod(part.shape) for part in {part for weight in weights for part in weight.parts})


def _named(*names: str, **settings: Any) -> Any:
    return Field(validation_alias=AliasChoices(*names), **settings)


class Architecture(BaseModel):
    """A family's defaults come in under the last of each field's names."""

    model_type: str
    hidden_size: int = _named("n_embd", "hidden_size", ge=1, le=2**20)
    layers: int = _named("n_layer", "num_hidden_layers", "layers", ge=1, le=4096)
    heads: Size = _named("n_head", "num_attention_heads", "heads")
    stated_key_heads: Size | None = _named("num_key_value_heads", "stated_key_heads", default=None)
    head_dim: Size | None = None
    inner_size: Size | None = _named("n_inner", "intermediate_size", "inner_size", default=None)
    vocab_size: Size
    positions: int = _named("n_positions", "max_position_embeddings", "positions", ge=1, le=2**31)
    tied: bool = _named("tie_word_embeddings", "tied")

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
    def token_table(self) -> str:
        return self.family.prefix + self.family.embeddings[0].name

    def weights(self, *, legacy: bool = False) -> list[Weight]:
        """In the order that MLC's converter stores them."""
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
            source = Part(self.token_table if self.tied else HEAD, (self.vocab_size, self.hidden_size))
            yield Weight(HEAD, "linear", (source,))

    def _weight(self, prefix: str, entry: Entry) -> Weight:
        columns = (getattr(self, entry.columns),) if entry.columns else ()
        parts = tuple(Part(prefix + name, (getattr(self, rows), *columns)) for name, rows in entry.parts.items())
        is_transposed = entry.kind == "linear" and self.family.transposed_checkpoint
        return Weight(prefix + entry.name, entry.kind, parts, is_transposed)


def rope_of(config: Mapping[str, Any]) -> tuple[float, dict[str, Any] | None]:
    """The base and any scaling, from the keys of transformers 4 or 5."""
    stated = config.get("rope_scaling") or config.get("rope_parameters")
    scaling = dict(stated) if isinstance(stated, Mapping) else {}
    base = scaling.pop("rope_theta", None) or config.get("rope_theta") or 10000.0
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    return base, None if kind == "default" else scaling | {"rope_type": kind}


def architecture_of(name: str, config: Mapping[str, Any]) -> Architecture:
    """Refuses what MLC's model of that type could not hold."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ModelError(f"{name} has the model_type {model_type!r}, not {', '.join(FAMILIES)}. {KEEP_NAMES_ADVICE}")
    family = FAMILIES[model_type]
    obstacles = [
        f"{key} = {config[key]}" for key, value in family.required.items() if bool(config.get(key, value)) != value
    ]
    if (scaling := rope_of(config)[1]) and scaling["rope_type"] != "llama3":
        obstacles.append(f"rope scaling of type {scaling['rope_type']}")
    if obstacles:
        raise ModelError(f"{name} has {' and '.join(obstacles)}, which MLC's {model_type} lacks. {KEEP_NAMES_ADVICE}")
    try:
        architecture = Architecture.model_validate({**family.defaults, **config})
    except ValidationError as error:
        raise ModelError(f"The config of {name} is faulty ({first_problem(error)}). Correct it.") from error
    if not architecture.head_size:
        raise ModelError(f"The config of {name} has more attention heads than hidden units. Correct it.")
    return architecture


def ignored_settings(config: Mapping[str, Any], family: Family) -> list[str]:
    return [
        f"MLC's model passes over {key} = {config[key]}, so it will not compute what transformers does"
        for key, usual in family.assumed.items()
        if config.get(key, usual[0]) not in usual
    ]
