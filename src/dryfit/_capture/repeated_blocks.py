"""Finds the long lists of identical blocks in a model, and shortens them so that it traces many times faster."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from dryfit._capture import torch_private
from dryfit._capture.stand_in import swapped_in
from dryfit._ir.folding import KEPT_PERIODS, Repeat

_LARGEST_KEPT_SHARE = 0.7  # of a list's blocks; beyond it, folding saves too little
_LONGEST_PERIOD = 8
_SETTING_TYPES = (bool, int, float, str, type(None))


def find_repeats(model: nn.Module, step: int = 1) -> list[Repeat]:
    """Return the outermost lists of blocks that repeat often enough to fold. Each period is a multiple of `step`."""
    repeats: list[Repeat] = []
    for name, module in model.named_modules():
        if any(name.startswith(repeat.prefix) for repeat in repeats):
            continue
        if isinstance(module, nn.ModuleList | nn.Sequential) and (repeat := _repeat_of(name, module, step)):
            repeats.append(repeat)
    return repeats


@contextmanager
def shortened(model: nn.Module, repeats: Sequence[Repeat]) -> Iterator[None]:
    """Drop the copies from the end of each list for a while, so that the blocks that stay keep their indices."""
    stand_ins = []
    for repeat in repeats:
        blocks = model.get_submodule(repeat.list_name)
        children = list(torch_private.own_tables(blocks)[2].items())
        stand_ins.append((blocks, vars(blocks) | {"_modules": dict(children[: -repeat.copies * repeat.period])}))
    with swapped_in(stand_ins):
        yield


def _repeat_of(name: str, blocks: nn.ModuleList | nn.Sequential, step: int) -> Repeat | None:
    """Return the pattern that leaves out the most blocks: some odd ones first, and then a period that repeats."""
    count, children = len(blocks), torch_private.own_tables(blocks)[2]
    if count * _LARGEST_KEPT_SHARE < KEPT_PERIODS or list(children) != [str(index) for index in range(count)]:
        return None
    if any(block is None for block in blocks):
        return None
    listed = sum(len(list(block.parameters())) for block in blocks)
    if not listed or len(list(blocks.parameters())) < listed:  # blocks that share weights are no copies of each other
        return None
    kinds, options = _kinds_of(list(blocks)), []
    for period in range(step, step * _LONGEST_PERIOD + 1, step):
        head = max((i + 1 for i in range(count - period) if kinds[i] != kinds[i + period]), default=0)
        options.append(Repeat(name, head + period, period, (count - head) // period - KEPT_PERIODS))
    best = max(options, key=lambda repeat: repeat.copies * repeat.period)
    return best if count - best.copies * best.period <= count * _LARGEST_KEPT_SHARE else None


def _kinds_of(blocks: list[nn.Module]) -> list[Hashable]:
    """Return a value for each block that is equal for those with the same structure and settings."""
    described = [_description(block, index, len(blocks)) for index, block in enumerate(blocks)]
    values: dict[Hashable, list[Hashable]] = {}
    for description in described:
        for key, value in description.items():
            values.setdefault(key, []).append(value)
    # A setting that is different in every block is its index, or follows from it.
    indices = {
        key for key, seen in values.items() if len(set(seen)) == len(seen) > 1 and isinstance(seen[0], int | float)
    }
    return [frozenset(item for item in description.items() if item[0] not in indices) for description in described]


def _description(block: nn.Module, index: int, count: int) -> dict[Hashable, Hashable]:
    description: dict[Hashable, Hashable] = {}
    configs: dict[int, Any] = {}
    for name, module in block.named_modules():
        parameters, buffers, _ = torch_private.own_tables(module)
        tensors = (tensor for tensor in (parameters | buffers).values() if tensor is not None)
        description[name] = (type(module), *((tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in tensors))
        description |= {(name, key): value for key, value in vars(module).items() if type(value) in _SETTING_TYPES}
        if hasattr(config := vars(module).get("config"), "__dict__"):
            configs[id(config)] = config
    for config in configs.values():  # such as transformers' layer_types
        lists = {key: value for key, value in vars(config).items() if isinstance(value, list) and len(value) == count}
        description |= {("", "config", key): repr(value[index]) for key, value in lists.items()}
    return description
