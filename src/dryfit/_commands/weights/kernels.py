"""The compiled SIMD loops of packing. Each lane quantizes its own group, so lanes are independent."""

from collections.abc import Callable
from functools import reduce
from operator import or_

from dryfit._commands.weights.narrow_floats import WHOLE, cast, magnitude, narrowed, rounded, rounded_if_normal, widened
from dryfit._commands.weights.vectors import INT16, LANES, KernelBuilder, Value, built_once, transpose
from dryfit._ir.trace import ITEM_BYTES
from dryfit._transform.cache_schemes import CacheScheme

_VECTOR_BYTES = 4 * LANES
_UNROLLED = 4
_LEGACY_FLOOR = 1e-4  # of a group's largest magnitude
_LARGEST = {"float16": 65504.0, "bfloat16": 255 * 2.0**120}
# The search puts a group's peak this many steps from the top code, and on in steps of a quarter.
_FIRST_TRY, _TRY_STEP, _TRIES = -0.9, 0.25, 8


def scale_dtype(scheme: CacheScheme) -> str:
    """Return the dtype in which the scheme's scales are stored."""
    return "float16" if scheme.dtype == "float16" else "bfloat16"


@built_once
def cast_kernel(source_dtype: str, target_dtype: str) -> Callable[..., None]:
    """Compile `kernel(source, target, vectors, peaks)`, which casts and tracks each lane's largest magnitude."""
    kernel = KernelBuilder(4)
    source, target, vectors, peaks = kernel.arguments
    with kernel.repeat(vectors) as index:
        value = widened(kernel.load(source + index * (LANES * ITEM_BYTES[source_dtype]), source_dtype), source_dtype)
        kernel.store(target + index * (LANES * ITEM_BYTES[target_dtype]), narrowed(value, target_dtype))
        kernel.store(peaks, magnitude(value).at_least(kernel.load(peaks, "uint32")))
    return kernel.compile()


@built_once
def quantize_kernel(scheme: CacheScheme, source_dtype: str, k_first: bool, refines: bool) -> Callable[..., None]:
    """Compile the kernel that quantizes a window of a matrix. `k_first` says that the source is [K, N].

    Its arguments are the source and its row stride; the counts of LANES-row blocks and of groups; the codes and their
    strides along N and K; the scales and their strides; and the peaks.
    """
    kernel = KernelBuilder(11)
    source, stride, blocks, groups, codes, codes_n, codes_k, scales, scales_n, scales_k, peaks = kernel.arguments
    item_bytes = ITEM_BYTES[source_dtype]
    group = _LaneGroups(kernel, scheme)

    def load(address: Value) -> Value:
        return widened(kernel.load(address, source_dtype), source_dtype)

    def scatter(address: Value, step: Value, value: Value) -> None:
        for lane in range(LANES):
            kernel.store(address + step * lane, value.lane(lane))

    # The inner loop walks along the source's rows.
    with kernel.repeat(groups if k_first else blocks) as outer, kernel.repeat(blocks if k_first else groups) as inner:
        block, number = (inner, outer) if k_first else (outer, inner)
        row = block * LANES
        kernel.store(group.peak, kernel.floats(0))
        with kernel.repeat(scheme.group_size // LANES) as tile:
            column = number * scheme.group_size + tile * LANES
            corner = source + (column * stride + row * item_bytes if k_first else row * stride + column * item_bytes)
            values = [load(corner + stride * line) for line in range(LANES)]
            values = values if k_first else transpose(values)
            peak = reduce(Value.at_least, map(magnitude, values), kernel.load(group.peak, "uint32"))
            kernel.store(group.peak, peak)
            for offset, value in enumerate(values):
                kernel.store(
                    group.address(tile * LANES + offset), value if refines else cast(value, source_dtype, scheme.dtype)
                )
        kernel.store(peaks, peak.at_least(kernel.load(peaks, "uint32")))

        scale = group.refined() if refines else group.as_mlc()
        scatter(scales + row * scales_n + number * scales_k, scales_n, narrowed(scale, scale_dtype(scheme)))
        with kernel.repeat(scheme.words_per_group) as index:
            places = range(scheme.codes_per_word)
            fields = (group.code(index * len(places) + place) << place * scheme.bits for place in places)
            word = reduce(or_, fields)
            address = codes + row * codes_n + (number * scheme.words_per_group + index) * codes_k
            scatter(address, codes_n, word.convert("trunc", INT16) if scheme.word_dtype == "uint16" else word)
    return kernel.compile()


class _LaneGroups:
    """A group of values for each lane, on the stack.

    `as_mlc` and `refined` turn it into codes and return the scales.
    """

    def __init__(self, kernel: KernelBuilder, scheme: CacheScheme) -> None:
        self._kernel, self._scheme = kernel, scheme
        self._values = kernel.scratch(scheme.group_size * _VECTOR_BYTES)
        self.peak, self._reach, self._best_fit, self._best_scale = (kernel.scratch(_VECTOR_BYTES) for _ in range(4))

    def address(self, index: Value | int) -> Value:
        return self._values + index * _VECTOR_BYTES

    def __getitem__(self, index: Value | int) -> Value:
        return self._kernel.load(self.address(index))

    def code(self, index: Value) -> Value:
        """Return a value's code. After adding WHOLE, the low bits of a float are its nearest integer."""
        return (self[index] + WHOLE).bits & (1 << self._scheme.bits) - 1

    def _update(self, *steps: Callable[[Value], Value]) -> None:
        """Apply each step to all values in a pass of its own, which keeps dependency chains short."""
        for step in steps:
            with self._kernel.repeat(self._scheme.group_size // _UNROLLED) as round_number:
                for offset in range(_UNROLLED):
                    index = round_number * _UNROLLED + offset
                    self._kernel.store(self.address(index), step(self[index]))

    def as_mlc(self) -> Value:
        """Quantize as MLC does, rounding every step to the model's dtype. A group of zeros gets code 0."""
        dtype, zero, peak = self._scheme.dtype, self._scheme.zero_code, self._kernel.load(self.peak)
        peak = rounded(peak.at_least(_LEGACY_FLOOR) if self._scheme.legacy else peak, dtype)
        scale = rounded(peak / zero, dtype)
        self._update(
            lambda value: (value / scale).at_least(-zero).at_most(zero),
            lambda steps: rounded_if_normal(steps, dtype) + zero,
            lambda code: rounded_if_normal(code, dtype),
        )
        return scale

    def refined(self) -> Value:
        """Quantize with the best of several scales. Each has the sign of the group's peak, so the top code is usable.

        Each try rounds the group with the peak near that code, and fits a scale to those codes by least squares. An
        error counts in proportion to its weight's size: counted alike, large weights get clipped, which lowers the
        weights' error and raises the model's.
        """
        kernel, scheme = self._kernel, self._scheme
        zero, top, indices = scheme.zero_code, scheme.zero_code + 1, range(scheme.group_size)
        size = kernel.load(self.peak)
        peak = (size * -1).where(reduce(Value.at_least, (self[index] for index in indices)) < size, size)

        def clamped(steps: Value) -> Value:
            return steps.at_least(-zero).at_most(top)

        kernel.store(self._reach, kernel.floats(top + _FIRST_TRY))
        kernel.store(self._best_fit, kernel.floats(0))
        kernel.store(self._best_scale, peak / top)  # which stays if no fit is a number
        with kernel.repeat(_TRIES):
            reach = kernel.load(self._reach)
            inverse, agreement, energy = reach / peak, kernel.floats(0), kernel.floats(0)
            for index in indices:
                value = self[index]
                steps = clamped(value * inverse) + WHOLE - WHOLE
                weighted = magnitude(value).floats * steps
                agreement, energy = agreement + weighted * value, energy + weighted * steps
            scale = agreement / energy
            fit = agreement * scale  # what this scale takes off the squared error
            is_better = fit > kernel.load(self._best_fit)
            for place, value in ((self._best_fit, fit), (self._best_scale, scale)):
                kernel.store(place, value.where(is_better, kernel.load(place)))
            kernel.store(self._reach, reach + _TRY_STEP)
        limit = _LARGEST[scale_dtype(scheme)] / top  # so that the top code decodes to a finite number
        scale = rounded(kernel.load(self._best_scale).at_least(-limit).at_most(limit), scale_dtype(scheme))
        self._update(lambda value: clamped(value / scale) + zero)
        return scale
