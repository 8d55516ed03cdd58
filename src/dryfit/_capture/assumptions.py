"""The assumptions made where control flow depends on weights, whose values are unknown."""

from enum import Enum

import torch

from dryfit._capture.boxes import Box


class Assumed(Enum):
    """An assumption about an unknown value. It is reported only if the model reads a value that depends on it."""

    ROUTING = "Choices that the weights decide (experts, top scores, next tokens) are spread evenly"
    THRESHOLD = "A value that the weights decide is above any threshold that it is compared with"
    FINITE = "Values that the weights decide are finite"
    SELECTION = "A mask that the weights decide selects every element"
    BOXES = "Non-maximum suppression keeps every box"
    NUMBER = "A number that the weights decide is taken as 1"
    INDEX = "An index computed from the weights takes its lowest value"
    META_INPUT = "Integer inputs on the meta device hold ones"
    RANDOM = "Random draws come from a fixed seed"
    KEEP_LAYERS = "A single random draw comes out high, so LayerDrop keeps every layer"
    LOOP = "A loop that the weights end stops after 100 rounds"
    UNFUSED_FLEX = (
        "flex_attention is called without torch.compile, so it holds all of its scores, in fp32. "
        "torch.compile(flex_attention) does not"
    )
    UNREAD_BLOCK_MASK = "A block mask is too large to evaluate, so flex_attention is timed as if it skipped no block"
    RNN_RESERVE = "cuDNN does not publish what an RNN keeps for backward; it is taken as every gate at every step"
    OUTSIDE_WEIGHTS = "Parameters that the model does not own, such as the loss's, are trained along with it"
    DENSE_GRADIENT = "A sparse embedding's gradient is counted as dense, which is an upper bound"
    LARGER_CHUNKS = "A loop over very many chunks of tokens is traced with fewer, larger ones, which need more memory"
    MOVED = "Tensors that the model moves to the CPU are still counted on the GPU"


HIGH_DRAW = 0.999

_COMPARISONS = {"gt": True, "ge": True, "ne": True, "lt": False, "le": False, "eq": False, "isclose": False}
_NOT_FINITE = ("isnan", "isinf", "isposinf", "isneginf")
CHOOSERS = ("topk", "argmax", "argmin", "max", "min", "multinomial", "sort", "argsort", "kthvalue")


def assumed_truth(op_name: str, unknown_is_first: bool) -> tuple[bool, Assumed]:
    """Return the assumed result of a predicate on unknown values. Opposite predicates get opposite results."""
    if op_name in _NOT_FINITE:
        return False, Assumed.FINITE
    answer = _COMPARISONS.get(op_name, True)
    if not unknown_is_first and op_name in ("gt", "ge", "lt", "le"):
        answer = not answer
    return answer, Assumed.THRESHOLD


def even_choice(shape: tuple[int, ...], axis: int | None, options: int, box: Box) -> torch.Tensor:
    """Return a box of indices that are dealt round-robin: distinct along `axis`, and each option equally often."""
    dealing_order = list(range(len(shape)))
    if axis is not None and shape:
        dealing_order.append(dealing_order.pop(axis))
    turn = torch.zeros((), dtype=torch.int64, device="cpu")
    for each in dealing_order:
        indices = torch.arange(box[each].start, box[each].stop, device="cpu")
        turn = turn * shape[each] + indices.view([len(indices) if other == each else 1 for other in range(len(shape))])
    return turn % max(options, 1)
