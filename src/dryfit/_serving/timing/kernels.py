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
_PLAIN = WeightFormat(16, _HALF)
_LEAST_TILE_ROWS, _WIDE_OUTPUTS = 16, 16_384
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
    flops_per_second: float  # over a long prompt, of the pairs that are not masked


def peak_flops(device: Device, dtype: str) -> float:
    return device.matrix_rate(dtype, allows_tf32=False)[0]


def compute_bits(weights: WeightFormat) -> int:
    dtype = weights.compute_dtype
    return 4 if dtype.startswith("float4") else 8 if dtype.startswith(("float8", "int8")) else 16


def is_expanded(weights: WeightFormat) -> bool:
    """Return whether the kernel widens each weight to 16 bits before it multiplies, as Marlin does."""
    return weights.bits < 16 == compute_bits(weights)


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
    nbytes = inputs * outputs * weights.bits / 8 + TOKENS * (inputs + 2 * outputs)
    compute = 2 * TOKENS * inputs * outputs / peak_flops(device, weights.compute_dtype)
    priced = _seconds([_product(rows, inputs, outputs, weights, device) for rows in _PRODUCT_ROWS], device)
    seconds = np.interp(TOKENS, _PRODUCT_ROWS, priced) * np.maximum(TOKENS / _PRODUCT_ROWS[-1], 1)
    return ProductTimes(seconds, nbytes / device.bytes_per_second, compute)


@lru_cache(maxsize=4096)
def flops_per_second(inputs: int, outputs: int, weights: WeightFormat, device: Device) -> float:
    """Return the rate of many such products side by side. Their depth decides how well they use the card."""
    wide = outputs * max(_WIDE_OUTPUTS // outputs, 1)
    (seconds,) = _seconds([_product(_LONG_TOKENS, inputs, wide, weights, device)], device)
    return 2 * _LONG_TOKENS * inputs * wide / seconds


@lru_cache(maxsize=256)
def reading_rates(device: Device) -> tuple[float, float]:
    """Return the time of a product with next to no work, and the bytes of weights that a large one reads a second."""
    sizes = ((1024, 256), (8192, _WIDE_OUTPUTS))
    least, large = _seconds([_product(_LEAST_TILE_ROWS, *size, _PLAIN, device) for size in sizes], device)
    return least, 2 * 8192 * _WIDE_OUTPUTS / (large - least)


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
    token_seconds = (long - short) / requests / (_LONG_TOKENS - _SHORT_TOKENS)
    request_seconds = max((short - least) / requests - _SHORT_TOKENS * token_seconds, 0)
    flops = prompts * 2 * heads * head_size * _LONG_TOKENS**2
    return AttentionRates(least, request_seconds, flops / prompt)
