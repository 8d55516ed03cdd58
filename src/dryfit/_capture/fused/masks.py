"""Attention that is told its mask in a few numbers, as flash-attn's, flex attention and Transformer Engine's are."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dryfit._capture import torch_private


@contextmanager
def without_dense_masks(on_window: Callable[[], None]) -> Iterator[None]:
    """Make transformers build no mask for sdpa, which then also has no need to repeat keys and values."""
    library = sys.modules.get("transformers.masking_utils")
    if library is None:
        yield
        return
    makers = library.ALL_MASK_ATTENTION_FUNCTIONS
    plain = makers["sdpa"]

    def no_mask(*args: Any, **kwargs: Any) -> Any:
        if not torch_private.is_recording():  # the table is shared with other threads, whose models are real
            return plain(*args, **kwargs)
        if 0 < (kwargs.get("local_size") or 0) < kwargs.get("kv_length", 0):
            on_window()
        return None

    makers["sdpa"] = no_mask
    try:
        yield
    finally:
        makers["sdpa"] = plain
