"""Infers the number of samples in a step from the periodicity of a memory log.

The changes from sample to sample repeat even where the level does not, as in a leak. Two things hide that. The first
step's backward pass is unlike the later ones, since it makes the gradients. And a model's blocks repeat too, though
neither the log's opening nor its end is such a block.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_MIN_OVERLAP = 4
_CANDIDATES = 12  # from each way of finding them
_OPENINGS = (8, 32, 128)  # samples
_EXACT = 1e-4  # a mismatch that rounding explains
_CLOSE = 0.02
_MAX_MISMATCH = 0.25

Floats = NDArray[np.float64]


class _ShiftMatch(NamedTuple):
    """The mismatch of the log with itself at one shift: 0 if the changes are equal, about 1 if they are unrelated."""

    shift: int
    opening: float  # of the first half of the first step with the second's
    ending: float  # of the last step with the one before
    steady: float  # of everything but the first step's second half
    whole: float
    compared: int  # samples in `steady`
    overlap: int

    @property
    def cautious_mismatch(self) -> float:
        """The mismatch, inflated by three standard errors of a correlation, since a few samples may match by chance."""
        return (self.steady + 0.05 * self.whole + _EXACT) * (1 + 3 / math.sqrt(self.overlap))


def samples_per_step(allocated_bytes: Sequence[int]) -> int | None:
    """Return the log's period, or None if none stands out. It needs at least a step and a half."""
    changes = np.diff(np.asarray(allocated_bytes, dtype=float))
    longest = min(2 * len(allocated_bytes) // 3, len(changes) - _MIN_OVERLAP)
    if longest < 2 or not np.ptp(changes):
        return None
    signal = np.sign(changes) * np.sqrt(np.abs(changes))  # so that a few large tensors do not decide alone
    best = min(
        (_match_at(signal, shift) for shift in _candidates(signal - signal.mean(), longest)),
        key=lambda fit: fit.cautious_mismatch,
    )
    # Several steps match about as well as one does.
    shifts = np.arange(2, best.shift + 1)
    fits = (_match_at(signal, int(shift)) for shift in shifts[best.shift % shifts == 0])
    fit = next(fit for fit in fits if fit.steady <= 2 * best.steady + _EXACT)
    is_beyond_chance = fit.steady < max(min(_MAX_MISMATCH, 1 - 3 / math.sqrt(fit.compared)), _EXACT)
    is_only_blocks = (
        max(fit.opening, fit.ending) > _MAX_MISMATCH or min(fit.opening, fit.ending) > 4 * fit.steady + _EXACT
    )
    is_step = fit.steady < _CLOSE or _frees_what_it_allocates(changes, fit.shift)
    return fit.shift if is_beyond_chance and is_step and not is_only_blocks else None


def _frees_what_it_allocates(changes: Floats, shift: int) -> bool:
    """Return whether a typical period frees most of what it allocates, as a step does and a block does not."""
    steps = changes[len(changes) % shift :].reshape(-1, shift)[-max(len(changes) // shift - 1, 1) :]
    return bool(np.median(np.abs(steps.sum(axis=1)) / np.maximum(np.ptp(steps.cumsum(axis=1), axis=1), 1)) < 0.5)


def _candidates(signal: Floats, longest: int) -> set[int]:
    """Return the shifts with the highest autocorrelation, for the whole signal and for its opening."""
    size = 1 << (2 * len(signal)).bit_length()
    spectrum, energy = np.fft.rfft(signal, size), np.concatenate(([0], np.cumsum(signal**2)))
    shifts = np.arange(2, longest + 1)
    found: set[int] = set()
    for length in (*_OPENINGS, len(signal)):
        overlap = np.minimum(length, len(signal) - shifts)
        products = np.fft.irfft(spectrum * np.fft.rfft(signal[:length], size).conj(), size)[shifts]
        similarity = products / (energy[overlap] + energy[shifts + overlap] - energy[shifts] + 1e-9 * energy[-1])
        found.update(shifts[np.argsort(-similarity.round(6), kind="stable")[:_CANDIDATES]].tolist())
    return found


def _match_at(signal: Floats, shift: int) -> _ShiftMatch:
    earlier, later = signal[:-shift], signal[shift:]
    errors, sizes = (earlier - later) ** 2, earlier**2 + later**2
    spreads = (earlier - signal.mean()) ** 2 + (later - signal.mean()) ** 2  # a steady climb matches at any shift
    opening, rest = slice(int(shift > 16), shift // 2), slice(shift, None)  # a log may open before the model is built

    def mismatch(scale: Floats, *parts: slice) -> float:
        return float(sum(errors[part].sum() for part in parts) / (sum(scale[part].sum() for part in parts) or 1))

    return _ShiftMatch(
        shift,
        opening=mismatch(sizes, opening),
        ending=mismatch(sizes, slice(max(len(errors) - shift, shift), None)),
        steady=mismatch(spreads, opening, rest),
        whole=mismatch(spreads, slice(None)),
        compared=len(errors[opening]) + len(errors[rest]),
        overlap=len(errors),
    )
