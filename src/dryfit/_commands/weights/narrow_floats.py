"""Emulates float16 and bfloat16 arithmetic in a kernel's float32 lanes.

One float32 operation followed by `rounded` equals that operation in float16: float32 has more than twice the digits,
so rounding twice does no harm.
"""

from dryfit._commands.weights.vectors import INT16, INT32, Value

_SIGN, _MAGNITUDE, _EXPONENT = 0x8000_0000, 0x7FFF_FFFF, 0x7F80_0000
_SMALLEST_NORMAL, _SMALLEST_NORMAL_BITS = 2.0**-14, 0x3880_0000  # of float16
_EXTRA_DIGITS, _EXTRA_BIAS = 13, 112  # float32's, over float16's
_LARGEST_BFLOAT16 = 0x7F7F_0000
# A float32 in this number's binade has no fraction, so adding it rounds to a whole number, ties to even.
WHOLE = 1.5 * 2**23


def magnitude(value: Value) -> Value:
    """Return the absolute value's bits, which sort as the numbers do, with infinity and then NaN on top."""
    return value.bits & _MAGNITUDE


def rounded(value: Value, dtype: str) -> Value:
    """Round to the nearest `dtype` value, ties to even. Values past float16's range stay finite."""
    if dtype == "float16":
        return _rounded_at(value, (value.bits & _EXPONENT).at_least(_SMALLEST_NORMAL_BITS))
    if dtype == "bfloat16":  # as TVM does it: next to the limit it truncates, so as never to make an infinity
        nearest = value.bits + ((value.bits >> 16) & 1) + 0x7FFF
        return (nearest.where(magnitude(value) < _LARGEST_BFLOAT16, value.bits) & 0xFFFF_0000).floats
    return value


def rounded_if_normal(value: Value, dtype: str) -> Value:
    """Round as `rounded` does, in one instruction less, where subnormal results do not matter."""
    return _rounded_at(value, value.bits & _EXPONENT) if dtype == "float16" else rounded(value, dtype)


def cast(value: Value, source_dtype: str, dtype: str) -> Value:
    if (source_dtype, dtype) == ("bfloat16", "float16"):  # its digits fit, but for those below 2^-24
        return value + 0.75 - 0.75
    return value if source_dtype == dtype else rounded(value, dtype)


def _rounded_at(value: Value, exponent_bits: Value) -> Value:
    """Round to float16's precision at an exponent, by adding and subtracting 1.5 * 2^(exponent + 13)."""
    shift = (exponent_bits + ((_EXTRA_DIGITS << 23) | (1 << 22))).floats
    return value + shift - shift


def widened(stored: Value, dtype: str) -> Value:
    """Convert stored bits to float32. float16's infinities and NaNs become finite numbers from 65,536 up."""
    if dtype == "float32":
        return stored
    bits = stored.convert("zext", INT32) << 16
    if dtype == "bfloat16":
        return bits.floats
    as_normal = (((bits & _MAGNITUDE) >> 16 - _EXTRA_DIGITS) + (_EXTRA_BIAS << 23)).floats
    size = as_normal.at_most(as_normal + as_normal - _SMALLEST_NORMAL)  # the second is a subnormal's value
    return (size.bits | (bits & _SIGN)).floats


def narrowed(value: Value, dtype: str) -> Value:
    """Round to `dtype`, and return the bits to store."""
    if dtype == "float32":
        return value
    if dtype == "bfloat16":
        return (rounded(value, dtype).bits >> 16).convert("trunc", INT16)
    size = rounded(magnitude(value).floats, dtype)
    as_normal = size.at_least((size + _SMALLEST_NORMAL) * 0.5)
    bits = (as_normal.bits >> _EXTRA_DIGITS) - (_EXTRA_BIAS << 10)
    return (bits | ((value.bits & _SIGN) >> 16)).convert("trunc", INT16)
