"""Limits each layer's attention to its window, or to the tokens that an indexer picks. A short trace shows neither."""

from collections.abc import Sequence

from dryfit._ir.decoder_facts import Decoder
from dryfit._serving.model.served_model import Layer

_NO_WINDOWS = "The config's windows could not be matched to the layers, so each is taken to attend to every token"
_NOT_SPARSE = "It is not clear which tokens the sparse attention reads, so it is timed as if it read them all"


def with_reach(
    blocks: Sequence[Sequence[Layer]], decoder: Decoder, context_tokens: int | None
) -> tuple[list[Layer], list[str]]:
    """Return the blocks' layers, and a warning for each limit that had to be left out."""
    is_matched = len(decoder.windows) == len(blocks)
    layers, is_picked = [], False
    for index, block in enumerate(blocks):
        window = decoder.windows[index] if is_matched else None
        for layer in block:
            if attention := layer.attention:
                if window and not (context_tokens and window.tokens >= context_tokens):
                    attention = attention._replace(window_tokens=window.tokens, is_chunked=window.is_chunked)
                if attention.index_heads:
                    is_picked = True
                    attention = attention._replace(selected_tokens=decoder.selected_tokens or context_tokens)
                elif is_picked and not window and index not in decoder.full_layers:  # it reuses an earlier pick
                    attention = attention._replace(selected_tokens=decoder.selected_tokens)
            layers.append(layer._replace(attention=attention))
    lacks_count = is_picked and not decoder.selected_tokens
    lacks_indexer = decoder.selected_tokens and not is_picked and len(decoder.full_layers) < len(blocks)
    doubts = {_NO_WINDOWS: decoder.windows and not is_matched, _NOT_SPARSE: lacks_count or lacks_indexer}
    return layers, [warning for warning, holds in doubts.items() if holds]
