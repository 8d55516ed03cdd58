"""The resolved MODEL argument, before anything is built."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class ModelSpec:
    """A description of where a model comes from.

    `content` depends on `kind`: a config's settings, a name within a library, a factory's location, a module, a trace
    or an info.json's data. `checkpoint` is the repository or folder that should have the weights. For a Hugging Face
    id, `commit` is the one that the config came from. `side_files` has every other parsed file that shapes the model,
    by its path within the folder or repository.
    """

    name: str
    kind: Literal["config", "timm", "torchvision", "uniskip", "factory", "module", "trace", "parts"]
    content: Any = None
    checkpoint: str | None = None
    args: Any = None
    kwargs: dict[str, Any] | None = None
    loss: Callable[[Any], Any] | None = None
    commit: str | None = None
    side_files: Mapping[str, Any] = field(default_factory=dict)
