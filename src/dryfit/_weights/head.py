"""Rewrites a separately stored head so that it computes the same probabilities and loses less to quantization."""

import numpy as np

from dryfit._record.weight_families import HEAD
from dryfit._record.weight_schemes import CacheScheme
from dryfit._weights.encoding import Adjustment
from dryfit._weights.floats import Floats, as_float32
from dryfit._weights.source import Source

_LARGEST_FACTOR = 4


def head_adjustments(source: Source, scheme: CacheScheme) -> dict[str, Adjustment]:
    """By the weight's name.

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
    gain = source.tensors[norm[0]]
    with np.errstate(all="ignore"):  # NaN is refused later, where its tensor is packed
        total = sum(as_float32(rows, table.dtype).sum(axis=0).astype(np.float64) for _, rows in table.windows())
        mean = np.asarray(total / table.shape[0], np.float32)
        sizes = np.abs(as_float32(gain.read(), gain.dtype))
        ratios = np.nan_to_num(np.sqrt(sizes / np.median(sizes)), nan=1).clip(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
    factors = np.exp2(np.rint(np.log2(ratios)))

    def centred_and_scaled(rows: Floats) -> Floats:
        with np.errstate(all="ignore"):
            return (rows - mean) * factors

    return {HEAD: centred_and_scaled} | dict.fromkeys(norm, lambda column: column / factors[:, None])
