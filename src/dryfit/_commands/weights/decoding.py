"""Reads a cache's records back as the values that MLC's kernels compute with."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dryfit._base.errors import DryfitError
from dryfit._commands.weights.checkpoint import SavedTensor
from dryfit._commands.weights.floats import as_float32
from dryfit._commands.weights.layout import StoredWeight
from dryfit._transform.cache_schemes import CacheScheme

_STEP_ITEMS = 2**18


def decode(stored: StoredWeight, records: Mapping[str, SavedTensor], scheme: CacheScheme) -> dict[str, NDArray[Any]]:
    """Decode a weight into checkpoint tensors, keyed by name."""
    weight, tensors = stored.weight, [records[name] for name in stored.arrays]
    values = _dequantized(stored, tensors, scheme) if stored.is_quantized else tensors[0].read()
    if weight.dtype is None:
        if not stored.is_quantized and scheme.dtype == "float32":
            values = as_float32(values, tensors[0].dtype)
        if not np.isfinite(values).all():
            raise DryfitError(f"{weight.name} in {tensors[-1].path} decodes to NaN or infinity. Pack it again.")
    if len(weight.parts) == 1:
        return {weight.parts[0].name: values.T if weight.transposed_parts else values}
    ends = np.cumsum([part.shape[0] for part in weight.parts[:-1]])
    return dict(zip((part.name for part in weight.parts), np.split(values, ends), strict=True))


def _dequantized(stored: StoredWeight, tensors: list[SavedTensor], scheme: CacheScheme) -> NDArray[Any]:
    codes, scales = (tensor.read().T if stored.is_transposed else tensor.read() for tensor in tensors)
    rows, columns = stored.weight.shape
    values, step = np.empty((rows, columns), scheme.dtype), max(_STEP_ITEMS // columns, 1)
    shifts = (scheme.bits * np.arange(scheme.codes_per_word)).astype(codes.dtype)
    for start in range(0, rows, step):
        fields = (codes[start : start + step, :, None] >> shifts) & ((1 << scheme.bits) - 1)
        groups = fields.astype(np.float32).reshape(len(fields), -1, scheme.group_size)
        scale = scales[start : start + step]
        with np.errstate(all="ignore"):
            if scheme.is_asymmetric:
                size, minimum = (as_float32(half, "bfloat16")[..., None] for half in (scale & 0xFFFF, scale >> 16))
                groups = groups * size + minimum
            else:  # exact in float32, and so rounded once, on being stored
                groups = (groups - scheme.zero_code) * as_float32(scale, tensors[1].dtype)[..., None]
            values[start : start + step] = groups.reshape(len(groups), -1)[:, :columns]
    return values
