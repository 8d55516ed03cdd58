"""Finds the part that does the work in a transformers model that only wraps others."""

import inspect
from typing import Any

from torch import nn


def runnable_part(model: Any) -> Any:
    """Return the model, or for one with no forward, such as an omni model, the part that reads the prompt."""
    return (type(model).forward is nn.Module.forward and _first_generator(model)) or model


def inner_generator(model: Any) -> Any:
    """Return the language model that a model like BLIP-2 hands its encoded image to when it generates, or None."""
    return _first_generator(model) if "pixel_values" in inspect.signature(model.generate).parameters else None


def _first_generator(model: Any) -> Any:
    return next((part for part in model.children() if hasattr(part, "generate") and part.can_generate()), None)
