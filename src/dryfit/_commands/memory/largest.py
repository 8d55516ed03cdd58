"""The largest batch or length that fits."""

from collections.abc import Callable

from dryfit._base.errors import ModelError
from dryfit._estimate.memory import Footprint


def largest_fitting(footprint_at: Callable[[int], Footprint], limit: int) -> int:
    """A size up to `limit` that fits while the next does not; 0 if even 1 is too large.

    Each size is really traced. Memory is close to linear in it, so a guess from two known sizes needs few rounds;
    halving the interval in between bounds the rounds where it is not.
    """
    try:
        known = {1: footprint_at(1)}
    except ModelError:  # batch norm, for one, cannot train on a single sample
        known = {2: footprint_at(2)}
    fitting, too_large = min(known), limit + 1
    if fitting > limit or not known[fitting].fits:
        return 0
    misses = 0
    while too_large - fitting > 1:
        width = too_large - fitting
        size = min(max(_guess(known, fitting, too_large, bisect=misses >= 2), fitting + 1), too_large - 1)
        known[size] = footprint_at(size)
        fitting, too_large = (size, too_large) if known[size].fits else (fitting, size)
        misses = misses + 1 if 2 * (too_large - fitting) > width else 0
    return fitting


def _guess(known: dict[int, Footprint], fitting: int, too_large: int, *, bisect: bool) -> int:
    is_bracketed = too_large in known
    if is_bracketed and bisect:
        return (fitting + too_large) // 2
    other = too_large if is_bracketed else min(known)
    low, high = known[fitting], known[other]
    slope = (high.peak_reserved_bytes - low.peak_reserved_bytes) / (other - fitting) if other != fitting else 0
    farthest = too_large if is_bracketed else 16 * fitting  # weights can hide the slope at first
    if slope <= 0:
        return (fitting + farthest) // 2
    reach = fitting + int((low.capacity_bytes - low.peak_reserved_bytes) / slope)
    return min(reach, farthest) if is_bracketed else min(max(reach + 1, fitting + fitting // 8), farthest)
