"""Keeps libraries from fetching kernels from the Hub, which would run a repository's code."""

import importlib.util
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch


def no_kernel_downloads() -> AbstractContextManager[object]:
    """Block kernel downloads. Some model files, and bitsandbytes, fetch one as they are imported."""
    if importlib.util.find_spec("kernels") is None:
        return nullcontext()
    return patch("kernels.get_kernel", side_effect=ImportError("dryfit downloads no kernels"))


@contextmanager
def same_kernels(model: Any) -> Iterator[None]:
    """Keep a loaded transformers model from choosing its kernels anew, as it does when its mode changes."""
    with ExitStack() as stack:
        for part in model.modules():
            if hasattr(type(part), "set_use_kernels"):
                stack.enter_context(patch.object(part, "set_use_kernels"))
        yield
