"""How long a step is, in a log of memory that does not say.

The changes from sample to sample repeat even where the level does not, as in a leak. Two things hide that. The first
step's backward pass is unlike the later ones, since it makes the gradients. And a model's blocks repeat too, though
neither the log's opening nor its end is such a block.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_LEAST_OVERLAP = 4
_CANDIDATES = 12  # from each way of finding them
_OPENINGS = (8, 32, 128)  # samples
_EXACT = 1e-4  # a mismatch that rounding explains
_CLOSE = 0.02
_MOST_MISMATCH = 0.25

Floats = NDArray[np.float64]


class _Fit(NamedTuple):
    """Mismatches at one shift: 0 where the changes are equal, and about 1 where they are unrelated."""

    shift: int
    opening: float  # of the first half of the first step with the second's
    ending: float  # of the last step with the one before
    steady: float  # of everything but the first step's second half
    whole: float
    compared: int  # samples in `steady`
    overlap: int

    @property
    def doubt(self) -> float:
        """Few samples may match by chance: the factor is for three standard errors of a correlation."""
        return (self.steady + 0.05 * self.whole + _EXACT) * (1 + 3 / math.sqrt(self.overlap))


def samples_per_step(allocated_bytes: Sequence[int]) -> int | None:
    """It needs a step and a half. None if no shift stands out."""
    changes = np.diff(np.asarray(allocated_bytes, dtype=float))
    longest = min(2 * len(allocated_bytes) // 3, len(changes) - _LEAST_OVERLAP)
    if longest < 2 or not np.ptp(changes):
        return None
    signal = np.sign(changes) * np.sqrt(np.abs(changes))  # so that a few large tensors do not decide alone
    best = min(
        (_fit(signal, shift) for shift in _candidates(signal - signal.mean(), longest)), key=lambda fit: fit.doubt
    )
    # Several steps match about as well as one does.
    shifts = np.arange(2, best.shift + 1)
    fits = (_fit(signal, int(shift)) for shift in shifts[best.shift % shifts == 0])
    fit = next(fit for fit in fits if fit.steady <= 2 * best.steady + _EXACT)
    is_beyond_chance = fit.steady < max(min(_MOST_MISMATCH, 1 - 3 / math.sqrt(fit.compared)), _EXACT)
    is_only_blocks = (
        max(fit.opening, fit.ending) > _MOST_MISMATCH or min(fit.opening, fit.ending) > 4 * fit.steady + _EXACT
    )
    is_step = fit.steady < _CLOSE or _swings(changes, fit.shift)
    return fit.shift if is_beyond_chance and is_step and not is_only_blocks else None


def _swings(changes: Floats, shift: int) -> bool:
    """Whether a typical step frees most of what it takes. A block's activations stay until backward."""
    steps = changes[len(changes) % shift :].reshape(-1, shift)[-max(len(changes) // shift - 1, 1) :]
    return bool(np.median(np.abs(steps.sum(axis=1)) / np.maximum(np.ptp(steps.cumsum(axis=1), axis=1), 1)) < 0.5)


def _candidates(signal: Floats, longest: int) -> set[int]:
    """The shifts at which the whole signal, or its opening, comes closest to itself."""
    size = 1 << (2 * len(signal)).bit_length()
    spectrum, energy = np.fft.rfft(signal, size), np.concatenate(([0], np.cumsum(signal**2)))
    shifts = np.arange(2, longest + 1)
    found: set[int] = set()
    for length in (*_OPENINGS, len(signal)):
        overlap = np.minimum(length, len(signal) - shifts)
        products = np.fft.irfft(spectrum * np.fft.rfft(signal[:length], size).conj(), size)[shifts]
        likeness = products / (energy[overlap] + energy[shifts + overlap] - energy[shifts] + 1e-9 * energy[-1])
        found.update(shifts[np.argsort(-likeness.round(6), kind="stable")[:_CANDIDATES]].tolist())
    return found


def _fit(signal: Floats, shift: int) -> _Fit:
    earlier, later = signal[:-shift], signal[shift:]
    errors, sizes = (earlier - later) ** 2, earlier**2 + later**2
    spreads = (earlier - signal.mean()) ** 2 + (later - signal.mean()) ** 2  # a steady climb matches at any shift
    opening, rest = slice(int(shift > 16), shift // 2), slice(shift, None)  # a log may open before the model is built

    def mismatch(scale: Floats, *parts: slice) -> float:
        return float(sum(errors[part].sum() for part in parts) / (sum(scale[part].sum() for part in parts) or 1))

    return _Fit(
        shift,
        opening=mismatch(sizes, opening),
        ending=mismatch(sizes, slice(max(len(errors) - shift, shift), None)),
        steady=mismatch(spreads, opening, rest),
        whole=mismatch(spreads, slice(None)),
        compared=len(errors[opening]) + len(errors[rest]),
        overlap=len(errors),
    )
