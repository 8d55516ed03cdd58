"""The resolved MODEL argument, before anything is built."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from dryfit._models.headers import Headers


@dataclass(frozen=True)
class Adapter:
    """A saved peft adapter: what messages call its config, the config's settings, and its weights' headers."""

    label: str
    settings: Mapping[str, Any]
    headers: Headers


@dataclass(frozen=True)
class ModelSpec:
    """A description of where a model comes from.

    `content` depends on `kind`: a config's settings, sentence-transformers' modules, a diffusers model or pipeline, a
    name within a library, a factory's location, a module, a trace, an info.json's data, or the path and
    text of a trainer's config, which has yet to be read for its model.
    `checkpoint` is the repository or folder that should have the weights. For a Hugging Face
    id, `commit` is the one that the config came from. `side_files` has every other parsed file that shapes the model,
    by its path within the folder or repository. With an `adapter`, all else describes its base.
    """

    name: str
    kind: Literal[
        "config", "sentence", "diffusers", "timm", "torchvision", "uniskip", "factory", "module", "trace", "parts",
        "trainer",
    ]  # fmt: skip
    content: Any = None
    checkpoint: str | None = None
    args: Any = None
    kwargs: dict[str, Any] | None = None
    loss: Callable[[Any], Any] | None = None
    commit: str | None = None
    side_files: Mapping[str, Any] = field(default_factory=dict)
    headers: Headers = field(default_factory=Headers)
    adapter: Adapter | None = None
    warnings: tuple[str, ...] = ()
    folder: str | None = None  # where a local config lies, with weights or without

    def description(self) -> object:
        """Return all that shapes the model, as a cache's key."""
        adapter = self.adapter and (self.adapter.settings, self.adapter.headers.stamp)
        return self.kind, self.content, self.side_files, self.headers.stamp, adapter, self.warnings
