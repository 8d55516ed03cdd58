"""How early releases of transformers 5 tie weights. Nothing but their version number tells them from later ones."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib.metadata import version
from typing import Any
from unittest.mock import patch


@cache
def _release() -> tuple[int, ...]:
    """Return the major and minor version, without the import that other models are spared."""
    return tuple(map(int, version("transformers").split(".")[:2]))


def ties_stored_copies() -> bool:
    """Return whether `from_pretrained` ties two stored weights of equal values, or loads both."""
    return _release() >= (5, 4)


def tying_on_meta() -> AbstractContextManager[object]:
    """Make transformers 5.0 tie the weights of a model that is built on the meta device, as it does on any other."""
    if _release() != (5, 0):
        return nullcontext()
    from transformers import PreTrainedModel

    initialize = PreTrainedModel.init_weights

    def initialize_and_tie(model: Any) -> None:
        initialize(model)
        model.tie_weights(recompute_mapping=False)

    return patch.object(PreTrainedModel, "init_weights", initialize_and_tie)
