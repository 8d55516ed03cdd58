"""Moves tokens to their experts and back as torchtitan does, with more copies than transformers makes.

torchtitan pads each expert's rows for the grouped product, undoes that afterwards, and weighs the results in fp32
(models/moe/moe.py and utils.py). The few rows of padding themselves are left out.
"""

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor

_STEPS = ("_grouped_linear", "_unsort", "_weighted_sum")


def padded_expert_replacements() -> Iterator[tuple[Any, str, Any]]:
    """Yield what to replace in transformers' experts. Other threads share them, and their models are real."""
    file: Any = sys.modules.get("transformers.integrations.moe")
    if not all(hasattr(file, name) for name in _STEPS):  # an older one runs its own steps
        return
    grouped_linear, unsort, weighted_sum = (getattr(file, name) for name in _STEPS)
    is_padded = False

    def multiply(rows: Tensor, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_padded
        if rows.is_meta and not is_padded:  # a row of zeros is appended, and then the rows are picked in padded order
            rows, is_padded = rows.clone().clone(), True
        elif rows.is_meta:
            is_padded = False
        return grouped_linear(rows, *args, **kwargs)

    def bring_back(rows: Tensor, order: Tensor) -> Any:
        if not rows.is_meta:
            return unsort(rows, order)
        unpadded = unsort(rows, order)
        by_token = unsort(unpadded, order)
        by_token.source = unpadded  # a variable holds it until the layer returns
        return by_token

    def combine(rows: Tensor, weights: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not rows.is_meta:
            return weighted_sum(rows, weights, *args, **kwargs)
        # torchtitan has a batched product here. It holds one fp32 copy less, but would be timed as padded tiles.
        return (rows.float() * weights.unsqueeze(-1)).sum(1).to(rows.dtype)

    yield from ((file, name, step) for name, step in zip(_STEPS, [multiply, bring_back, combine], strict=True))
