"""Keeps libraries from fetching kernels from the Hub, which would run a repository's code."""

import importlib.util
from contextlib import AbstractContextManager, nullcontext
from unittest.mock import patch


def no_kernel_downloads() -> AbstractContextManager[object]:
    """Block kernel downloads. Some model files, and bitsandbytes, fetch one as they are imported."""
    if importlib.util.find_spec("kernels") is None:
        return nullcontext()
    return patch("kernels.get_kernel", side_effect=ImportError("dryfit downloads no kernels"))
