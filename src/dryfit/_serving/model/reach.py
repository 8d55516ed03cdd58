"""Limits each layer's attention to its window, or to the tokens that an indexer picks. A short trace shows neither."""

from collections.abc import Sequence

from dryfit._ir.decoder_facts import Decoder, Window
from dryfit._serving.model.served_model import Layer

_NO_WINDOWS = "The config's windows could not be matched to the layers, so each is taken to attend to every token"
_NOT_SPARSE = "It is not clear which tokens the sparse attention reads, so it is timed as if it read them all"


def with_reach(
    blocks: Sequence[Sequence[Layer]], decoder: Decoder, context_tokens: int | None
) -> tuple[list[Layer], list[str]]:
    """Return the blocks' layers, and a warning for each limit that had to be left out."""
    warnings = []
    if decoder.windows and len(decoder.windows) != len(blocks):
        decoder, warnings = decoder.model_copy(update={"windows": []}), [_NO_WINDOWS]
    has_indexer = any(layer.attention and layer.attention.index_heads for block in blocks for layer in block)
    if has_indexer != bool(decoder.selected_tokens):
        warnings.append(_NOT_SPARSE)
    selected_tokens = (decoder.selected_tokens or context_tokens) if has_indexer else None
    windows = decoder.windows or [None] * len(blocks)
    windows = [None if window and context_tokens and window.tokens >= context_tokens else window for window in windows]
    pairs = zip(blocks, windows, strict=True)
    return [_limited(layer, window, selected_tokens) for block, window in pairs for layer in block], warnings


def _limited(layer: Layer, window: Window | None, selected_tokens: int | None) -> Layer:
    if (attention := layer.attention) is None:
        return layer
    if window:
        attention = attention._replace(window_tokens=window.tokens, is_chunked=window.is_chunked)
    if attention.index_heads or not window:  # a layer without an indexer reads what an earlier one picked
        attention = attention._replace(selected_tokens=selected_tokens)
    return layer._replace(attention=attention)
