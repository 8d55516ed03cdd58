"""Turns an exception from the model's own code into an error message for the user."""

import re
import traceback
from pathlib import Path

from dryfit._base.errors import ModelError, summarize
from dryfit._capture.askers import is_users_file
from dryfit._capture.operators import dtype_name
from dryfit._capture.source import Example


class ForwardError(ModelError):
    """The model was built, and raised when it was run."""


def _users_line(error: BaseException) -> str:
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if path.is_file() and is_users_file(frame.filename):
            return f" ({path.name}, line {frame.lineno})"
    return ""


def build_failure(name: str, error: BaseException) -> ModelError:
    return ModelError(
        f"{name} could not be built{_users_line(error)}: {summarize(error)}. "
        "Check its config or its code; --debug shows the traceback."
    )


def _unsupported(name: str, error: Exception) -> str | None:
    if re.search(r"Cannot access storage of (Sparse|Batched|Nested)|NestedInt", str(error)):
        return (
            f"{name} uses sparse or nested tensors, or vmap, which dryfit cannot trace. "
            "Trace a version with dense, padded tensors; --debug shows where."
        )
    return None


def preparation_failure(name: str, error: Exception) -> ModelError:
    return ModelError(
        _unsupported(name, error)
        or f"{name} could not be prepared: {summarize(error)}. Check its inputs; --debug shows the traceback."
    )


def run_failure(name: str, example: Example, module: str, error: Exception) -> ModelError:
    if reason := _unsupported(name, error):
        return ModelError(reason)
    inputs = example.inputs()
    shapes = ", ".join(f"{'x'.join(map(str, x.shape)) or 'scalar'}:{dtype_name(x.dtype)}" for x in inputs[:4])
    hint = "".join(f"{warning}. " for warning in example.warnings)
    return ForwardError(
        f"{name} raised{f' in {module}' if module else ''}{_users_line(error)} on inputs of {shapes or 'no tensors'}: "
        f"{summarize(error)}. {hint}{example.advice}; --debug shows the traceback."
    )
