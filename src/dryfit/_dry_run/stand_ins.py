"""The values that a script gets when it reads something that the weights decide."""

import torch
from torch import Tensor

from dryfit._capture.log import Log
from dryfit._capture.values import cell_of

_FIRST_NUMBER = 0.5
_FALL_PER_OP = 1e-7  # so a loss improves a little, and nothing stops early or skips its checkpoint
_SEARCHED_OPS = 50


def stand_in_number(log: Log) -> float:
    return _FIRST_NUMBER / (1 + _FALL_PER_OP * len(log.ops))


def stand_in_for(log: Log, tensor: Tensor) -> Tensor:
    """Return host values for an unknown tensor: probabilities that add up to 1, or else numbers near a half."""
    shape, dtype = tuple(tensor.shape), tensor.dtype
    if not dtype.is_floating_point:
        return torch.ones(shape, dtype=dtype, device="cpu")
    if options := _softmax_options(log, cell_of(tensor).storage):
        return torch.full(shape, 1 / options, dtype=dtype, device="cpu")
    if tensor.numel() == 1:
        return torch.full(shape, stand_in_number(log), dtype=dtype, device="cpu")
    # They differ, since people divide by a spread.
    return torch.linspace(0.4, 0.6, tensor.numel(), device="cpu").to(dtype).view(shape)


def _softmax_options(log: Log, storage: int) -> int | None:
    for op in reversed(log.ops[-_SEARCHED_OPS:]):
        if storage in op.allocates:
            if op.kernel.name != "aten._softmax":
                return None
            return op.kernel.outputs[0].shape[op.kernel.arguments["dim"]] if op.kernel.outputs[0].shape else 1
    return None
