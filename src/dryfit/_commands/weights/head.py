"""Rewrites the head of a GPT so that it computes the same probabilities and loses less to quantization."""

import numpy as np

from dryfit._commands.weights.encoding import Adjustment
from dryfit._commands.weights.floats import Floats, checked_float32
from dryfit._commands.weights.source import SourceModel
from dryfit._transform.cache_families import HEAD
from dryfit._transform.cache_schemes import CacheScheme

_LARGEST_FACTOR = 4


def head_adjustments(source: SourceModel, scheme: CacheScheme) -> dict[str, Adjustment]:
    """Return the functions to apply to the head and the final norm before quantizing, by weight name.

    Centring: every token's row shares a large common part, which meets the largest activations. Taking it out moves
    all logits by the same amount, which softmax does not see.
    Scaling: an error in a column counts in proportion to the final norm's gain. So the column is multiplied by a
    factor and the norm divided by it. The root of the gain balances that column against its neighbours in the group,
    and a power of two is exact.
    """
    architecture = source.architecture
    if architecture is None or not architecture.family.rewrites_head or not scheme.bits:
        return {}
    family, table = architecture.family, source.tensors[architecture.token_table if architecture.tied else HEAD]
    norm = [family.prefix + entry.name for entry in family.final_norm]
    # The rewrite would hide a bad value, or spread it.
    gain, *_ = [checked_float32(t.name, t.read(), t.dtype, scheme.dtype) for t in (source.tensors[n] for n in norm)]
    windows = (checked_float32(table.name, rows, table.dtype, scheme.dtype) for _, rows in table.windows())
    total = sum(rows.sum(axis=0).astype(np.float64) for rows in windows)
    mean, sizes = np.asarray(total / table.shape[0], np.float32), np.abs(gain)
    ratios = sizes / np.median(sizes) if np.median(sizes) else np.ones_like(sizes)
    factors: Floats = np.exp2(np.rint(np.log2(np.sqrt(ratios).clip(1 / _LARGEST_FACTOR, _LARGEST_FACTOR))))
    return {HEAD: lambda rows: (rows - mean) * factors} | dict.fromkeys(norm, lambda column: column / factors[:, None])
