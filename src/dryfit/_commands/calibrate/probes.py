"""The suite that `calibrate` runs: single layers, at sizes drawn from the range that models use."""

import math
import random
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Shape = tuple[int, ...]

_DRAWS = 5000
_STEMS = ((3, 2, 32), (7, 2, 64), (3, 1, 64), (4, 4, 96), (16, 16, 384))  # window, stride, channels


class ProbeSpec(NamedTuple):
    """The definition of a probe.

    `function` takes a tensor for each of `shapes`, and `phases` are the passes to time.
    """

    name: str
    function: Callable[..., Any]
    shapes: list[Shape]
    phases: tuple[Literal["forward", "backward"], ...] = ("forward", "backward")
    channels_last: bool = False


class _Sizes(random.Random):
    def between(self, low: float, high: float, multiple: int = 1) -> int:
        """Draw a log-uniform size, rounded to a multiple."""
        return max(round(math.exp(self.uniform(math.log(low), math.log(high))) / multiple), 1) * multiple


def probe_specs(max_flops: float, max_elements: float) -> Iterator[ProbeSpec]:
    """Yield the suite. The limits keep each probe to a few hundredths of a second on this machine."""
    sizes = _Sizes(0)
    for is_batched, count in ((False, 30), (True, 8)):
        yield from _first_valid(partial(_products, sizes, max_flops, max_elements, is_batched=is_batched), count)
    for sort, count in {"pointwise": 24, "spatial": 20, "depthwise": 16, "grouped": 10, "stem": 6}.items():
        yield from _first_valid(partial(_convolution, sizes, max_flops, max_elements, sort), count)
    yield from _attention(sizes, max_flops)
    yield from _recurrences(max_flops)
    for share in (0.004, 0.03, 0.2, 1):
        yield from _streaming(share * max_elements, with_rare_ops=share < 1)


def _product(transposed: tuple[bool, bool], left: Tensor, right: Tensor) -> Tensor:
    return (left.mT if transposed[0] else left) @ (right.mT if transposed[1] else right)


def _first_valid(draw: Callable[[], list[ProbeSpec] | None], count: int) -> Iterator[ProbeSpec]:
    """Return the first `count` draws that are within the limits, or as many as were found."""
    return chain.from_iterable(islice(filter(None, (draw() for _ in range(_DRAWS))), count))


def _products(sizes: _Sizes, max_flops: float, max_elements: float, *, is_batched: bool) -> list[ProbeSpec] | None:
    """Draw a matrix product in three layouts: a linear layer's forward, input gradient and weight gradient."""
    count = (sizes.between(4, 256),) if is_batched else ()
    rows = sizes.between(16, 1024) if is_batched else sizes.between(1, max_elements / 256)
    inward, outward = (sizes.between(16, 512, 8) if is_batched else sizes.between(48, 16384, 16) for _ in range(2))
    flops = 2 * math.prod(count) * rows * inward * outward
    elements = math.prod(count) * max(rows * inward, rows * outward, inward * outward)
    if not max_flops / 400 < flops < max_flops or elements > 1.5 * max_elements:
        return None
    layouts = {
        (False, True): [(rows, inward), (outward, inward)],
        (False, False): [(rows, outward), (outward, inward)],
        (True, False): [(rows, outward), (rows, inward)],
    }
    return [
        ProbeSpec("matmul", partial(_product, transposed), [count + shape for shape in shapes], ("forward",))
        for transposed, shapes in layouts.items()
    ]


def _convolution(sizes: _Sizes, max_flops: float, max_elements: float, sort: str) -> list[ProbeSpec] | None:
    side, batch = sizes.choice((7, 14, 28, 56, 112)), sizes.between(1, max_elements / 2**19)
    inward, outward = sizes.between(16, 2048, 16), sizes.between(16, 2048, 16)
    window, stride, groups = 1 if sort == "pointwise" else 3, sizes.choice((1, 1, 1, 2)), 1
    if sort == "depthwise":
        outward, groups, window = inward, inward, sizes.choice((3, 3, 5, 7))
    elif sort == "grouped":
        groups = sizes.between(2, 32)
        inward = outward = groups * sizes.choice((4, 8, 16, 16, 24, 32, 64))
    elif sort == "stem":
        inward, side, (window, stride, outward) = 3, 224, sizes.choice(_STEMS)
    elif max(inward, outward) > 8 * min(inward, outward):
        return None
    flops = 2 * batch * (side / stride) ** 2 * outward * inward / groups * window**2
    elements = batch * side**2 * max(inward, outward / stride**2)
    if flops > 0.7 * max_flops or not max_elements / 200 < elements < max_elements / (3 if groups > 1 else 1.5):
        return None
    convolve = partial(functional.conv2d, stride=stride, padding=window // 2 if window > stride else 0, groups=groups)
    shapes: list[Shape] = [(batch, inward, side, side), (outward, inward // groups, window, window)]
    return [ProbeSpec("convolution", convolve, shapes, channels_last=sizes.random() < 0.25)]


def _attend(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return functional.scaled_dot_product_attention(query, key, value, **options)


def _attention(sizes: _Sizes, max_flops: float) -> Iterator[ProbeSpec]:
    for length in (48, 128, 256, 512):
        for options in ({}, {"is_causal": True}, {"dropout_p": 0.1}):
            size = sizes.choice((32, 64, 64))
            wanted_flops = max_flops / (40 if "dropout_p" in options else 12)
            head_flops = 2 * 4 * max(length, 128) * length * size  # in a batch of 2
            heads = max(round(wanted_flops / head_flops), 1)
            yield ProbeSpec("attention", partial(_attend, **options), [(2, length, heads, size)] * 3)


def _recur(is_lstm: bool, steps: Tensor, *weights: Tensor) -> Tensor:
    state = steps.new_zeros(1, steps.shape[1], weights[1].shape[1])
    options = (False, 1, 0.0, True, False, False)  # no biases, one layer, no dropout, training, one way, time first
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights are not")  # cuDNN copies them, once for all the steps
        if is_lstm:
            return torch.lstm(steps, (state, state), weights, *options)[0]
        return torch.gru(steps, state, weights, *options)[0]


def _recurrences(max_flops: float) -> Iterator[ProbeSpec]:
    for gates in (3, 4):
        for width in (128, 768):
            length = min(max(round(max_flops / 8 / (4 * gates * width**2 * 16)), 2), 48)
            yield ProbeSpec("rnn", partial(_recur, gates == 4), [(length, 16, width), *[(gates * width, width)] * 2])


def _indices(like: Tensor, count: int, limit: int) -> Tensor:
    return torch.arange(count, device=like.device) * 7919 % limit


def _streaming(elements: float, *, with_rare_ops: bool) -> Iterator[ProbeSpec]:
    width = 256 if elements < 1e6 else 1024
    rows = max(round(elements / width / 16), 1) * 16
    side = 14 if elements < 1e6 else 56
    table, image = (rows, width), (4, max(round(elements / 4 / side**2 / 8), 1) * 8, side, side)
    channels, heads = image[1:2], (4, rows // 4, width // 64, 64)
    unary: dict[str, Callable[..., Any]] = {
        "relu": torch.relu,
        "gelu": functional.gelu,
        "silu": functional.silu,
        "softmax": partial(torch.softmax, dim=-1),
        "log_softmax": partial(torch.log_softmax, dim=-1),
    }
    rare: dict[str, Callable[..., Any]] = {
        "tanh": torch.tanh,
        "sigmoid": torch.sigmoid,
        "hardswish": functional.hardswish,
        "hardtanh": functional.relu6,
        "dropout": partial(functional.dropout, p=0.1),
    }
    for name, function in (unary | rare if with_rare_ops else unary).items():
        yield ProbeSpec(name, function, [table])
    forward_only: dict[str, tuple[Callable[..., Any], list[Shape]]] = {
        "add": (torch.add, [table, table]),
        "add_": (Tensor.add_, [table, table]),
        "relu_": (Tensor.relu_, [table]),
        "mul": (torch.mul, [table, table]),
        "scale": (lambda x: x * 0.5, [table]),
        "broadcast": (torch.mul, [table, (width,)]),
        "pow": (lambda x: x**2, [table]),
        "sum of rows": (lambda x: x.sum(0), [table]),
        "mean": (lambda x: x.mean(-1), [table]),
        "clone": (torch.clone, [table]),
        "swap": (lambda x: x.transpose(1, 2).contiguous(), [heads]),
        "transpose": (lambda x: x.permute(0, 2, 3, 1).contiguous(), [image]),
        "cat": (lambda x, y: torch.cat((x, y), 1), [(rows, width // 2)] * 2),
        "zeros": (torch.zeros_like, [table]),
    }
    for name, (function, shapes) in forward_only.items():
        yield ProbeSpec(name, function, shapes, ("forward",))
    yield ProbeSpec("layer norm", lambda x, w, b: functional.layer_norm(x, (width,), w, b), [table, (width,), (width,)])
    yield ProbeSpec(
        "batch norm", lambda x, w, b: functional.batch_norm(x, None, None, w, b, True), [image, channels, channels]
    )
    normalize = lambda x, w, b: functional.batch_norm(x, w.detach(), b.detach().abs(), w, b)  # noqa: E731
    yield ProbeSpec("batch norm in eval", normalize, [image, channels, channels], ("forward",))
    yield ProbeSpec("embedding", lambda w: functional.embedding(_indices(w, 512, rows), w), [table])
    if with_rare_ops:
        yield ProbeSpec("group norm", lambda x, w, b: functional.group_norm(x, 8, w, b), [image, channels, channels])
        yield ProbeSpec("max pool", partial(functional.max_pool2d, kernel_size=3, stride=2, padding=1), [image])
        yield ProbeSpec("max pool", partial(functional.max_pool2d, kernel_size=2), [image])
        yield ProbeSpec("average pool", partial(functional.avg_pool2d, kernel_size=2), [image])
