"""What MODEL turned out to be, before anything is built."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class ModelSpec:
    """`content` is the config's settings, the name within a library, the factory's place, the module or the trace."""

    name: str
    kind: Literal["config", "timm", "torchvision", "uniskip", "factory", "module", "trace"]
    content: Any = None
    args: Any = None
    kwargs: dict[str, Any] | None = None
    loss: Callable[[Any], Any] | None = None
