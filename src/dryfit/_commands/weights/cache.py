"""Opens a weight cache from any tool, and derives the layout that its config implies."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dryfit._base.errors import DryfitError, ModelError
from dryfit._commands.weights.architecture import UnsupportedModel, architecture_of
from dryfit._commands.weights.chat_config import transformers_config_of
from dryfit._commands.weights.checkpoint import SavedTensor
from dryfit._commands.weights.configs import (
    CHAT_CONFIG_NAME,
    ORIGIN_NAME,
    ChatConfig,
    Origin,
    check_fetched,
    is_present,
    read_fetched,
    read_or_default,
)
from dryfit._commands.weights.layout import Layout, lay_out
from dryfit._commands.weights.manifest import MANIFEST_NAMES, Manifest, read_manifest
from dryfit._commands.weights.source import plain_weights
from dryfit._commands.weights.weight import Weight
from dryfit._transform.cache_families import FAMILIES
from dryfit._transform.cache_schemes import CACHE_SCHEMES, Array, find_scheme


class UnknownLayout(ModelError):
    """No config says which tensors the cache should hold. The cache may still be valid."""


@dataclass(frozen=True)
class WeightCache:
    """A weight cache on disk: its manifest and its config files."""

    manifest_path: Path
    manifest: Manifest
    chat: ChatConfig
    origin: Origin | None
    given_config: Mapping[str, Any] | None  # from --model

    @property
    def folder(self) -> Path:
        return self.manifest_path.parent

    @property
    def quant(self) -> str | None:
        return self.chat.quant or (self.origin.quant if self.origin else None)

    @property
    def is_plain(self) -> bool:
        return self.origin is not None and self.origin.plain_tensors is not None

    @property
    def is_legacy(self) -> bool:
        return any(record.name == "param_0" for record in self.manifest.records) and not self.is_plain

    @property
    def config(self) -> Mapping[str, Any]:
        """The most complete transformers config that is available."""
        return self.given_config or (self.origin.config if self.origin else transformers_config_of(self.chat))

    @property
    def arrays(self) -> dict[str, Array]:
        return {record.name: Array(record.shape, record.loaded_dtype) for record in self.manifest.records}

    def tensors(self) -> dict[str, SavedTensor]:
        return {
            record.name: SavedTensor(
                record.name, self.folder / shard.path, record.offset, record.shape, record.stored_dtype
            )
            for shard in self.manifest.shards
            for record in shard.records
        }

    def expected_layout(self) -> Layout:
        """Return the layout that the config implies. If no file names the scheme, the best match is used."""
        if self.chat.quantization not in (None, *CACHE_SCHEMES):
            raise UnknownLayout(f"dryfit does not know the scheme {self.chat.quantization}")
        weights, held = self._expected_weights(), self.arrays.items()
        names = [self.quant] if self.quant in CACHE_SCHEMES else list(CACHE_SCHEMES)
        layouts = (lay_out(weights, find_scheme(name, legacy=self.is_legacy)) for name in names)
        return max(layouts, key=lambda layout: len(layout.arrays.items() & held))

    def _expected_weights(self) -> list[Weight]:
        if self.origin is not None and self.origin.plain_tensors is not None:
            return plain_weights(self.origin.plain_tensors)
        if self.given_config:
            name, config = "--model", self.given_config
        elif self.chat.settings or self.origin is None:  # the library is compiled from it, so it goes before the origin
            name, config = str(self.folder / CHAT_CONFIG_NAME), transformers_config_of(self.chat)
        else:
            name, config = str(self.folder / ORIGIN_NAME), self.origin.config
        model_type = config.get("model_type")
        if model_type is None or not (self.given_config or self.chat.settings or self.origin):
            raise UnknownLayout("no config in the folder gives the model's sizes; --model MODEL can")
        if str(model_type) not in FAMILIES:
            raise UnknownLayout(f"dryfit knows the tensors of {', '.join(FAMILIES)}, and not of {model_type}")
        try:
            return architecture_of(name, config).weights(legacy=self.is_legacy)
        except UnsupportedModel as error:
            raise UnknownLayout(str(error).partition(". ")[0]) from error


def open_cache(place: Path, config: Mapping[str, Any] | None = None) -> WeightCache:
    """Read a cache's manifest and configs. `place` is its folder or its manifest."""
    path = place
    if os.path.isdir(place):  # noqa: PTH112  (Path.is_dir raises for a very long name)
        found = [place / name for name in MANIFEST_NAMES if is_present(place / name)]
        if not found:
            raise DryfitError(f"{place} has no {' or '.join(MANIFEST_NAMES)}. Name a cache's folder, or its manifest.")
        path = found[0]
    check_fetched(path)
    manifest, chat = read_manifest(path), read_or_default(ChatConfig, path.with_name(CHAT_CONFIG_NAME))
    origin = path.with_name(ORIGIN_NAME)
    return WeightCache(path, manifest, chat, read_fetched(Origin, origin) if is_present(origin) else None, config)
