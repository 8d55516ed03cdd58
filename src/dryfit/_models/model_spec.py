"""What MODEL turned out to be, before anything is built."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class ModelSpec:
    """`content` is the config's settings, the name within a library, the factory's place, the module, the trace, or
    an info.json's figures. `checkpoint` is the repository or folder that should have the weights.
    """

    name: str
    kind: Literal["config", "timm", "torchvision", "uniskip", "factory", "module", "trace", "parts"]
    content: Any = None
    checkpoint: str | None = None
    args: Any = None
    kwargs: dict[str, Any] | None = None
    loss: Callable[[Any], Any] | None = None
