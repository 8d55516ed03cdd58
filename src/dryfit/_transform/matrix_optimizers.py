"""Adafactor and Muon, which update one tensor at a time and whose costs depend on its shape."""

import math
from functools import lru_cache
from typing import NamedTuple

from dryfit._ir.trace import ITEM_BYTES, Kernel, TensorSpec

SYNC = Kernel("aten._local_scalar_dense")
_NEWTON_SCHULZ_ROUNDS = 5


class TensorUpdate(NamedTuple):
    state_sizes: tuple[int, ...]
    scratch_sizes: tuple[int, ...]  # at the update's peak
    kernels: tuple[Kernel, ...]
    lingering: int = 0  # so many of the first temporaries live on, in a loop's variable, through the next tensor's turn


@lru_cache(maxsize=2**14)
def sweep_kernel(name: str, traffic_bytes: int, tensors: int, sweeps: int) -> Kernel:
    """Return the kernel of some foreach calls over a list of tensors."""
    arguments = {"tensors": tensors, "sweeps": sweeps}
    return Kernel(f"dryfit.{name}", (TensorSpec.flat(traffic_bytes),), ("traffic",), (), arguments)


@lru_cache(maxsize=2**12)
def adafactor_update(shape: tuple[int, ...], share: float, dtype: str, is_transformers: bool) -> TensorUpdate:
    """Return the update of a share of a parameter's rows. transformers' works in fp32, and torch's in `dtype`."""
    numel = math.ceil(math.prod(shape) * share)
    item_bytes = 4 if is_transformers else ITEM_BYTES[dtype]
    nbytes, is_factored = numel * item_bytes, len(shape) > 1
    state: tuple[int, ...] = (nbytes,)
    if is_factored and numel:
        state = (math.ceil(numel / shape[-1]) * item_bytes, math.prod(shape) // shape[-2] * item_bytes)
    if is_transformers:
        # norms 2, square and epsilon 4, means 2, estimate 1, gradient 3, clipping and rate 4, update 5; and casts
        casts = ITEM_BYTES[dtype] < 4
        kernel = sweep_kernel("optimizer_update", (21 + 4 * casts) * nbytes, 1, 12)
        return TensorUpdate(state, (nbytes,) * (2 + 2 * casts), (kernel,), lingering=1)
    # norms 4, estimate 1, division, clamp and root 6, gradient 3, update 3; the host reads two of the norms
    kernel = sweep_kernel("optimizer_update", 17 * nbytes, 1, 9)
    return TensorUpdate(state, (nbytes,) * (1 if is_factored else 2), (SYNC, kernel, SYNC), lingering=1)


@lru_cache(maxsize=2**12)
def muon_update(shape: tuple[int, int], share: float, dtype: str) -> TensorUpdate:
    """Return the update of a share of a matrix. Its Newton-Schulz rounds need all of it, and run in bf16."""
    short, long = sorted(shape)
    wide, tall, gram = (TensorSpec.dense(size, "bfloat16") for size in ((short, long), (long, short), (short, short)))
    factors = ((wide, tall._replace(strides=(1, long)), gram), (gram, gram, gram), (gram, wide, wide))
    products = tuple(Kernel("aten.mm", (left, right), ("self", "mat2"), (out,)) for left, right, out in factors)
    whole_bytes = wide.numel * ITEM_BYTES[dtype]
    own_bytes = math.ceil(wide.numel * share) * ITEM_BYTES[dtype]
    # momentum 3, look-ahead 3, decay 2, update 3; and in bf16 the norm and the division
    sweep = sweep_kernel("optimizer_update", 11 * own_bytes + 3 * wide.nbytes, 1, 4)
    scratch = (whole_bytes, wide.nbytes, wide.nbytes, gram.nbytes, gram.nbytes)
    return TensorUpdate((own_bytes,), scratch, (sweep, *products * _NEWTON_SCHULZ_ROUNDS))
