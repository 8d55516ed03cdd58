"""Runs a model on the meta device before it is traced, to learn whether it takes some inputs and what they become."""

import inspect
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dryfit._capture.autocast import transformers_autocast_on_meta
from dryfit._capture.nested import tensors_outside_caches
from dryfit._capture.session import weightless
from dryfit._capture.stand_in import Cast, MetaTwins, standing_in

_MERGES = ("masked_scatter", "masked_scatter_", "index_put", "index_put_", "__setitem__")


class _Merged(BaseException):
    """The model reached the point where features replace placeholders. No `except Exception` may let it go on."""

    def __init__(self, rows: int) -> None:
        self.rows = rows


class _MergeWatcher(TorchFunctionMode):
    """Stops a model as it writes features into the embeddings of a sequence of known length."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _MERGES and args[0].is_floating_point():
            embeddings, source = args[0], args[2] if len(args) > 2 else kwargs.get("values", kwargs.get("source"))
            is_sequence = embeddings.shape[:-1] in ((1, self._length), (self._length,))
            if is_sequence and isinstance(source, Tensor) and source.dim() > 1:
                raise _Merged(source.numel() // embeddings.shape[-1])
        return func(*args, **kwargs)


@contextmanager
def _probing(model: Any) -> Iterator[None]:
    with (
        standing_in(model, MetaTwins(Cast(), channels_last=False)),
        weightless(),
        transformers_autocast_on_meta(model),
        torch.no_grad(),
    ):
        model.eval()
        yield


def check_runs(model: Any, inputs: Mapping[str, Any]) -> None:
    """Raise the model's own exception if it cannot take these inputs."""
    with _probing(model):
        model(**inputs)


def merged_rows(model: Any, inputs: Mapping[str, Tensor]) -> int | None:
    """Return how many features the model puts in place of placeholders, or None if it was not seen to put any."""
    # The inputs cannot yet have the right count of placeholders, so transformers must not check it.
    with _probing(model), patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1"):
        try:
            with _MergeWatcher(inputs["input_ids"].shape[1]):
                model(**inputs)
        except _Merged as merged:
            return merged.rows
    return None


def feature_rows(model: Any, modality: str, inputs: Mapping[str, Tensor]) -> int | None:
    """Return how many features the model's `get_image_features` or its like makes, or None if it has no such method."""
    methods = filter(None, (getattr(module, f"get_{modality}_features", None) for module in model.modules()))
    method = next((each for each in methods if inputs.keys() & inspect.signature(each).parameters), None)
    if method is None:
        return None
    accepted = inspect.signature(method).parameters
    with _probing(model):
        output = method(**{name: value for name, value in inputs.items() if name in accepted})
        features = tensors_outside_caches(getattr(output, "pooler_output", output))
        return sum(math.prod(each.shape[:-1]) for each in features)
