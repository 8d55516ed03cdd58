"""The resolved MODEL argument, before anything is built."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class ModelSpec:
    """A description of where a model comes from.

    `content` depends on `kind`: a config's settings, a name within a library, a factory's location, a module, a trace
    or an info.json's data. `checkpoint` is the repository or folder that should have the weights. For a Hugging Face
    id, `commit` is the one that the config came from.
    """

    name: str
    kind: Literal["config", "timm", "torchvision", "uniskip", "factory", "module", "trace", "parts"]
    content: Any = None
    checkpoint: str | None = None
    args: Any = None
    kwargs: dict[str, Any] | None = None
    loss: Callable[[Any], Any] | None = None
    commit: str | None = None
