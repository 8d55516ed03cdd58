"""Writes an engine's kernels as the kernel time model knows them, and asks it for their times.

Nothing here depends on the serving constants, so every answer is kept for the next deployment that needs it.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dryfit._estimate.timing.device import Device
from dryfit._estimate.timing.kernel_time import fitted_constants, time_kernels
from dryfit._ir.trace import Kernel, TensorSpec
from dryfit._serving.formats import WeightFormat
from dryfit._serving.timing.curves import SIZES, TOKENS, Seconds

_HALF = "float16"  # every card with tensor cores multiplies it at its full 16-bit rate
_LEAST_TILE_ROWS = 16
_PRODUCT_ROWS = tuple(size for size in SIZES if _LEAST_TILE_ROWS <= size <= 8192)
_ALIGNMENT = 16  # engines pad their weights
_LONG_TOKENS, _SHORT_TOKENS, _MANY_REQUESTS = 8192, 64, 128
_WIDEST_PRICED_HEAD, _LARGEST_PRICED_GROUP = 256, 16


class ProductTimes(NamedTuple):
    """One product at each of SIZES: the kernel model's time, and the two ideal times."""

    seconds: Seconds
    memory_seconds: Seconds
    compute_seconds: Seconds


class AttentionRates(NamedTuple):
    """What attention reaches on a card, with heads of one shape."""

    launch_seconds: float
    request_seconds: float  # for each request that decodes, however short its context
    bytes_per_second: float  # of the cache
    flops_per_second: float  # over a long prompt, of the pairs that are not masked


def peak_flops(device: Device, dtype: str) -> float:
    return device.matrix_rate(dtype, allows_tf32=False)[0]


def _seconds(kernels: Sequence[Kernel], device: Device) -> list[float]:
    times = time_kernels(kernels, device, fitted_constants())
    return [times[kernel].seconds for kernel in kernels]


def _aligned(size: float) -> int:
    return max(round(size / _ALIGNMENT), 1) * _ALIGNMENT


def _product(rows: int, inputs: int, outputs: int, weights: WeightFormat, device: Device) -> Kernel:
    """Return the 16-bit product that reads as many bytes as this one, and keeps the tensor cores as long.

    The kernel model's own fp8 products are PyTorch's, which at a few hundred rows take twice as long as an engine's.
    """
    depth = _aligned(inputs * peak_flops(device, _HALF) / peak_flops(device, weights.compute_dtype))
    outputs = _aligned(outputs)
    factors = (TensorSpec.dense((rows, depth), _HALF), TensorSpec((depth, outputs), (1, depth), _HALF))
    result, arguments = TensorSpec.dense((rows, outputs), _HALF), {"weight_bits": weights.bits * inputs / depth}
    return Kernel("aten.mm", factors, ("self", "mat2"), (result,), arguments)


@lru_cache(maxsize=4096)
def product_times(inputs: int, outputs: int, weights: WeightFormat, device: Device) -> ProductTimes:
    priced = _seconds([_product(rows, inputs, outputs, weights, device) for rows in _PRODUCT_ROWS], device)
    seconds = np.interp(TOKENS, _PRODUCT_ROWS, priced) * np.maximum(TOKENS / _PRODUCT_ROWS[-1], 1)
    nbytes = inputs * outputs * weights.bits / 8 + TOKENS * (inputs + 2 * outputs)
    flops = 2 * TOKENS * inputs * outputs
    return ProductTimes(seconds, nbytes / device.bytes_per_second, flops / peak_flops(device, weights.compute_dtype))


@lru_cache(maxsize=4096)
def grouped_rates(inputs: int, outputs: int, weights: WeightFormat, device: Device) -> tuple[float, float, float]:
    """Return a grouped product's time with next to no work, its bytes of weights a second, and its FLOP/s.

    Experts side by side are one wide product, so it is their depth that decides how well the card is used.
    """
    wide = outputs * max(2**27 // (inputs * outputs), 1)
    shapes = ((_LEAST_TILE_ROWS, 256), (_LEAST_TILE_ROWS, wide), (_LONG_TOKENS, wide))
    least, reading, computing = _seconds([_product(rows, inputs, n, weights, device) for rows, n in shapes], device)
    weight_bytes, flops = inputs * wide * weights.bits / 8, 2 * _LONG_TOKENS * inputs * wide
    return least, weight_bytes / max(reading - least, weight_bytes / device.bytes_per_second), flops / computing


@lru_cache(maxsize=256)
def streaming_bytes_per_second(device: Device) -> float:
    """Return the rate of a large elementwise kernel."""
    operand = TensorSpec.dense((_LONG_TOKENS, _LONG_TOKENS), _HALF)
    (seconds,) = _seconds([Kernel("aten.add", (operand, operand), ("self", "other"), (operand,))], device)
    return 3 * operand.nbytes / seconds


def has_newer_attention(device: Device) -> bool:
    """Return whether engines have attention for this card's own matrix units: FlashAttention-3, or FlashInfer's."""
    return (device.gpu.capability or 0) // 10 in (9, 10)


@lru_cache(maxsize=1024)
def attention_rates(heads: int, kv_heads: int, head_size: int, device: Device) -> AttentionRates:
    head_size, heads = min(head_size, _WIDEST_PRICED_HEAD), min(heads, kv_heads * _LARGEST_PRICED_GROUP)
    name = f"aten._scaled_dot_product_{'cudnn' if has_newer_attention(device) else 'flash'}_attention"

    def attention(requests: int, rows: int, context: int) -> Kernel:
        query = TensorSpec.dense((requests, heads, rows, head_size), _HALF)
        cache = TensorSpec.dense((requests, kv_heads, context, head_size), _HALF)
        return Kernel(name, (query, cache, cache), ("query", "key", "value"), (query,), {"is_causal": rows > 1})

    requests, prompts = _MANY_REQUESTS * max(8 // kv_heads, 1), max(32 // heads, 1)
    shapes = [(1, 1, 512), (requests, 1, _SHORT_TOKENS), (requests, 1, _LONG_TOKENS), (prompts, *[_LONG_TOKENS] * 2)]
    least, short, long, prompt = _seconds([attention(*shape) for shape in shapes], device)
    token_bytes = 4 * kv_heads * head_size
    token_seconds = max(
        (long - short) / requests / (_LONG_TOKENS - _SHORT_TOKENS), token_bytes / device.bytes_per_second
    )
    request_seconds = max((short - least) / requests - _SHORT_TOKENS * token_seconds, 0)
    flops = prompts * 2 * heads * head_size * _LONG_TOKENS**2
    return AttentionRates(least, request_seconds, token_bytes / token_seconds, flops / prompt)
