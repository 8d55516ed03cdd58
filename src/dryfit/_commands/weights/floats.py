"""Converts stored floats for numpy, which has no bfloat16, and checks that values fit their target dtype."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dryfit._base.errors import ModelError

Floats = NDArray[np.float32]
_FLOAT16_OVERFLOW = 65520.0  # the least that rounds to infinity


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


def as_float32(stored: NDArray[Any], dtype: str) -> Floats:
    if dtype == "bfloat16":
        return (stored.astype(np.uint32) << 16).view(np.float32)
    with np.errstate(over="ignore"):
        return stored.astype(np.float32, copy=False)


def checked_float32(name: str, stored: NDArray[Any], dtype: str, target_dtype: str) -> Floats:
    values = as_float32(stored, dtype)
    check_range(name, float(np.maximum(values.max(), -values.min())), dtype, target_dtype)
    return values


def check_range(name: str, peak: float, source_dtype: str, target_dtype: str) -> None:
    """Raise if a tensor's largest magnitude is not finite or overflows the target dtype.

    `peak` comes from a kernel, which reads float16's infinity as 65,536 and its NaNs as more.
    """
    if not math.isfinite(peak) or (source_dtype == "float16" and peak >= _FLOAT16_OVERFLOW):
        raise ModelError(f"{name} holds NaN or infinite values. Pack from a sound checkpoint.")
    if target_dtype == "float16" and peak >= _FLOAT16_OVERFLOW:
        raise ModelError(f"{name} reaches {peak:,.6g}, past float16's 65,504. Use --quant q4f32_1 or q0f32.")
