"""Finds the largest batch or length that fits."""

from collections.abc import Callable
from typing import Literal

from dryfit._base.collector import collector_paused
from dryfit._base.errors import ModelError, SequenceTooShort
from dryfit._estimate.memory import Footprint
from dryfit._predict.predict import predict
from dryfit._predict.predictor import Predictor
from dryfit._predict.session import ModelSession
from dryfit._report.progress import progress
from dryfit._workload.workload import Workload


def largest_size(
    session: ModelSession,
    workload: Workload,
    option: Literal["batch", "seq"],
    limit: int,
    steps: int | None,
    expandable: bool,
) -> int:
    """Return the largest value of an option that fits. It is found on folded traces, and checked on a whole one."""
    predictor, gpu = Predictor(session), session.gpu(workload)

    def folded(size: int) -> Footprint:
        return predictor.prediction(workload.replace(**{option: size})).footprint(steps, expandable=expandable)

    def whole(size: int) -> Footprint:
        return predict(session.trace(workload.replace(**{option: size})), gpu).footprint(steps, expandable=expandable)

    with collector_paused(), progress(f"Finding the largest --{option}"):
        size = largest_fitting(folded, limit)
        return size if size == 0 or whole(size).fits else largest_fitting(whole, limit)


def largest_fitting(
    footprint_at: Callable[[int], Footprint], limit: int, known: dict[int, Footprint] | None = None
) -> int:
    """Return a size up to `limit` that fits while the next does not, or 0 if even 1 is too large.

    Each size is really traced. Memory is close to linear in it, so a guess from two known sizes needs few rounds;
    halving the interval in between bounds the rounds where it is not.
    """
    known = known or {}
    if not any(footprint.fits for footprint in known.values()):
        known |= _at_smallest(footprint_at)
    fitting = min(known)
    too_large = min((size for size, footprint in known.items() if not footprint.fits), default=limit + 1)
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


def _at_smallest(footprint_at: Callable[[int], Footprint]) -> dict[int, Footprint]:
    try:
        return {1: footprint_at(1)}
    except SequenceTooShort as error:
        return {error.least: footprint_at(error.least)}
    except ModelError:  # batch norm, for one, cannot train on a single sample
        return {2: footprint_at(2)}


def _guess(known: dict[int, Footprint], fitting: int, too_large: int, *, bisect: bool) -> int:
    """Return the next size to try, where a line through two known peaks meets the capacity, or else a midpoint."""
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
