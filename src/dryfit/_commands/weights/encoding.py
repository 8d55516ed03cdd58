"""Encodes a checkpoint into records, one band of rows at a time. Bands are small and independent."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dryfit._base.errors import ModelError
from dryfit._commands.weights.checkpoint import SavedTensor
from dryfit._commands.weights.floats import Floats, as_float32, check_range, numpy_dtype
from dryfit._commands.weights.kernels import cast_kernel, quantize_kernel, scale_dtype
from dryfit._commands.weights.layout import StoredWeight
from dryfit._commands.weights.vectors import LANES
from dryfit._ir.trace import ITEM_BYTES
from dryfit._transform.cache_schemes import CacheScheme

Adjustment = Callable[[Floats], Floats]
_BAND_BYTES = 8 * 2**20  # of output: enough that a transposed block's rows are worth a write each


class RecordBlock(NamedTuple):
    """A rectangle of a record's values. Its rows lie `pitch` items apart in the record, from item `start` on."""

    record: str
    start: int
    pitch: int
    values: NDArray[Any]


@dataclass(frozen=True)
class Band:
    """A range of rows of one checkpoint tensor, which one thread encodes."""

    stored: StoredWeight
    tensor: SavedTensor  # as a matrix
    first_row: int  # where the tensor begins among the weight's joined parts
    start: int
    stop: int
    adjust: Adjustment | None

    @property
    def source_bytes(self) -> int:
        return (self.stop - self.start) * self.tensor.shape[1] * ITEM_BYTES[self.tensor.dtype]

    @property
    def dtype(self) -> str:
        """The dtype of the values that `windows` yields."""
        return "float32" if self.adjust or self.tensor.dtype == "float64" else self.tensor.dtype

    def windows(self, multiple: int = 1) -> Iterator[tuple[int, NDArray[Any]]]:
        for first, rows in self.tensor.windows(self.start, self.stop, multiple):
            values = rows if self.dtype == self.tensor.dtype else as_float32(rows, self.tensor.dtype)
            yield first - self.start, self.adjust(values) if self.adjust else values


def bands_of(
    stored: StoredWeight, tensors: Mapping[str, SavedTensor], scheme: CacheScheme, adjust: Adjustment | None
) -> Iterator[Band]:
    first_row, unit = 0, math.lcm(LANES, scheme.group_size)
    bits = scheme.bits if stored.is_quantized else 32
    for part in stored.weight.parts:
        tensor = tensors[part.name].as_matrix()
        rows, columns = tensor.shape
        step = max(8 * _BAND_BYTES // (bits * columns * unit), 1) * unit
        for start in range(0, rows, step):
            yield Band(stored, tensor, first_row, start, min(start + step, rows), adjust)
        first_row += rows


def encode(band: Band, scheme: CacheScheme, refines: bool) -> list[RecordBlock]:
    if band.stored.is_quantized:
        return _quantized(band, scheme, refines)
    [(record, array)] = band.stored.arrays.items()
    values = band.tensor.rows(band.start, band.stop) if band.stored.weight.dtype else _cast(band, scheme)
    if band.stored.weight.transposed_parts:
        return [RecordBlock(record, band.start, array.shape[1], values.T)]
    return [RecordBlock(record, (band.first_row + band.start) * values.shape[1], values.shape[1], values)]


def _cast(band: Band, scheme: CacheScheme) -> NDArray[Any]:
    dtype = scheme.dtype if scheme.legacy else scale_dtype(scheme)
    rows, columns = band.stop - band.start, band.tensor.shape[1]
    target, peaks = np.empty(rows * columns + LANES, numpy_dtype(dtype)), np.zeros(LANES, np.float32)
    for first, window in band.windows():
        values = _padded(window.reshape(1, -1), 1, LANES)
        place = target[first * columns :].ctypes.data
        cast_kernel(band.dtype, dtype)(values.ctypes.data, place, values.size // LANES, peaks.ctypes.data)
    check_range(band.tensor.name, float(peaks.max()), band.dtype, scheme.dtype)
    return target[:-LANES].reshape(rows, columns)


def _padded(values: NDArray[Any], row_multiple: int, column_multiple: int, mode: Any = "constant") -> NDArray[Any]:
    missing = -len(values) % row_multiple, -values.shape[1] % column_multiple
    return np.pad(values, [(0, count) for count in missing], mode) if any(missing) else values


def _quantized(band: Band, scheme: CacheScheme, refines: bool) -> list[RecordBlock]:
    stored, k_first = band.stored, band.stored.weight.transposed_parts
    rows, columns = (band.stop - band.start, band.tensor.shape[1])[:: -1 if k_first else 1]
    order: Any = "F" if stored.is_transposed else "C"
    codes, scales = (np.empty(*array, order) for array in scheme.arrays(rows + -rows % LANES, columns))
    if not scheme.is_asymmetric:
        scales = np.empty(scales.shape, np.uint16, order)
    peaks = np.zeros(LANES, np.float32)
    multiples = (scheme.group_size, LANES) if k_first else (LANES, scheme.group_size)
    for first, window in band.windows(multiples[0]):
        row, group = (0, first // scheme.group_size) if k_first else (first, 0)
        targets = codes[row:, group * scheme.words_per_group :], scales[row:, group:]
        if scheme.is_asymmetric:
            values = as_float32(window, band.dtype)
            peaks[0] = np.maximum(peaks[0], np.abs(values).max())
            _asymmetric(values.T if k_first else values, *targets, scheme, refines)
            continue
        values = _padded(window, *multiples)
        height, width = values.shape[:: -1 if k_first else 1]
        places = (number for target in targets for number in (target.ctypes.data, *target.strides))
        quantize_kernel(scheme, band.dtype, k_first, refines)(
            values.ctypes.data, values.strides[0], height // LANES, scheme.groups(width), *places, peaks.ctypes.data
        )
    _check_peak(band, float(peaks.max()), scheme, refines)
    _clear_padding(codes, columns, scheme)

    row, group = (0, band.start // scheme.group_size) if k_first else (band.first_row + band.start, 0)
    blocks = []
    for (record, array), values in zip(stored.arrays.items(), (codes[:rows], scales[:rows]), strict=True):
        column, pitch = group * values.shape[1] // scales.shape[1], array.shape[1]
        if stored.is_transposed:
            blocks.append(RecordBlock(record, column * pitch + row, pitch, values.T))
        else:
            blocks.append(RecordBlock(record, row * pitch + column, pitch, values))
    return blocks


def _check_peak(band: Band, peak: float, scheme: CacheScheme, refines: bool) -> None:
    check_range(band.tensor.name, peak, band.dtype, scheme.dtype)
    if not refines and scheme.dtype == "float16":
        with np.errstate(over="ignore"):
            restored = np.float16(peak) / np.float16(scheme.zero_code) * np.float16(scheme.zero_code)
        if np.isinf(restored):
            raise ModelError(
                f"{band.tensor.name} reaches {peak:,.6g}, which MLC's rounding takes past float16. Drop --method mlc."
            )


def _clear_padding(codes: NDArray[Any], columns: int, scheme: CacheScheme) -> None:
    """Set the padding in each row's last group to code 0, which is not the code of the value zero."""
    if missing := -columns % scheme.group_size:
        kept = scheme.group_size - missing - scheme.codes_per_word * np.arange(scheme.words_per_group)
        masks = (1 << scheme.bits * kept.clip(0, scheme.codes_per_word).astype(np.int64)) - 1
        codes[:, -scheme.words_per_group :] &= masks.astype(codes.dtype)


def _asymmetric(values: Floats, codes: NDArray[Any], scales: NDArray[Any], scheme: CacheScheme, refines: bool) -> None:
    """Quantize in the legacy q4f32_1. With `refines`, codes are chosen after rounding the scale and minimum."""
    rows, top = len(values), (1 << scheme.bits) - 1
    groups = _padded(values, 1, scheme.group_size, "edge").reshape(rows, -1, scheme.group_size)
    with np.errstate(all="ignore"):
        low = groups.min(axis=2)
        pair = np.stack([(groups.max(axis=2) - low) / np.float32(top), low], axis=2)
        flat, peaks = _padded(pair.reshape(1, -1), 1, LANES), np.zeros(LANES, np.float32)
        halves: NDArray[Any] = np.empty(flat.size, np.uint16)
        cast_kernel("float32", "bfloat16")(flat.ctypes.data, halves.ctypes.data, flat.size // LANES, peaks.ctypes.data)
        halves = halves[: pair.size].reshape(pair.shape)
        pair = as_float32(halves, "bfloat16") if refines else pair
        steps = np.fmin(np.fmax(np.rint((groups - pair[..., 1:]) / pair[..., :1]), 0), top).astype(np.uint32)
    shifts = scheme.bits * np.arange(scheme.codes_per_word, dtype=np.uint32)
    words = np.bitwise_or.reduce(steps.reshape(rows, -1, scheme.codes_per_word) << shifts, axis=2)
    codes[:rows, : words.shape[1]] = words
    scales[:rows, : low.shape[1]] = np.ascontiguousarray(halves).view(np.uint32)[..., 0]
