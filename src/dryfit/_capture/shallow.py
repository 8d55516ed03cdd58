"""Lets three of a model's many like blocks stand for all of them, which makes a trace many times quicker."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from dryfit._capture import torch_private
from dryfit._capture.stand_in import swapped_in

_LEAST_BLOCKS = 8
_KEPT = 3  # the first and the last meet the rest of the model, and the middle one meets only its like


@contextmanager
def fewer_blocks(model: nn.Module) -> Iterator[dict[str, int]]:
    """Gives the middle block of each list that was shortened, with the count of blocks that it stands for."""
    stands_for: dict[str, int] = {}
    shortened: list[tuple[nn.Module, dict[str, Any]]] = []
    for name, module in model.named_modules():
        is_inside_another = any(name.startswith(f"{block.rpartition('.')[0]}.") for block in stands_for)
        if isinstance(module, nn.ModuleList | nn.Sequential) and not is_inside_another and _is_uniform(module):
            children = list(torch_private.own_tables(module)[2].items())
            stands_for[f"{name}.{children[1][0]}".lstrip(".")] = len(children) - _KEPT + 1
            shortened.append((module, vars(module) | {"_modules": dict(children[:_KEPT])}))
            if not name:
                break
    with swapped_in(shortened):
        yield stands_for


def _is_uniform(blocks: nn.ModuleList | nn.Sequential) -> bool:
    """Long, with one class, one shape and one attention window, and each with weights of its own."""
    if len(blocks) < _LEAST_BLOCKS or any(block is None for block in blocks):
        return False
    shapes = {tuple((p.shape, p.requires_grad) for p in block.parameters()) for block in blocks}
    if len(shapes) > 1 or not (own := shapes.pop()) or len(list(blocks.parameters())) < len(blocks) * len(own):
        return False
    kinds = {tuple(getattr(part, "sliding_window", None) for part in block.modules()) for block in blocks}
    return len(kinds) == len(set(map(type, blocks))) == 1
