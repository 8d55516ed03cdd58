"""Reads numbers as people write them: 10B, 500M, 50k, 1e9, 1,000,000 or $500.

`Quantity`, `Dollars` or `Length` goes in an option's annotation, after its `Field`:

    tokens: Annotated[float | None, Field(gt=0), Quantity, Option("The job's size.")] = None
"""

import re
from collections.abc import Mapping
from decimal import Decimal

from pydantic import BeforeValidator
from pydantic_core import PydanticCustomError

_POWERS = {"": 0, "k thousand": 3, "m million": 6, "b bn billion": 9, "t trillion": 12}
_DECIMAL_SCALES = {name: 10**power for names, power in _POWERS.items() for name in names.split(" ")}
_BINARY_SCALES = {"": 1, "k": 2**10, "m": 2**20}
# A comma counts only between groups of three digits, so that a decimal comma is refused and never dropped.
_NUMBER = re.compile(
    r"(?P<digits>[+-]?([1-9]\d{0,2}(,\d{3})+(\.\d*)?|\d+(_\d+)*(\.\d*)?|\.\d+)(e[+-]?\d{1,3})?) ?(?P<suffix>[a-z]*)"
)


def _scaled(text: str, scales: Mapping[str, int], expected: str) -> Decimal:
    match = _NUMBER.fullmatch(text.strip().lower())
    if match is None or match["suffix"] not in scales:
        raise PydanticCustomError("quantity", "it should be {expected}", {"expected": expected})
    return Decimal(match["digits"].replace(",", "")) * scales[match["suffix"]]


def _quantity(value: object) -> object:
    if not isinstance(value, str):
        return value
    return float(_scaled(value, _DECIMAL_SCALES, "a number such as 50k, 500M, 10B, 1.5T or 1e9"))


def _dollars(value: object) -> object:
    if not isinstance(value, str):
        return value
    if re.match(r"0\d|,\d", value):  # what is left of an unquoted $500 or $1,000
        raise PydanticCustomError("quantity", "a shell takes $ and a digit for a variable, so leave out the $")
    amount = re.sub(r"^(us)?\$|(\$|usd)$", "", value.strip().lower())
    return float(_scaled(amount, _DECIMAL_SCALES, "US dollars, such as 500 or 1.5k"))


def _length(value: object) -> object:
    if not isinstance(value, str):
        return value
    expected = "a whole number such as 8192, or 8k for the same"
    length = _scaled(value, _BINARY_SCALES, expected)
    if length != length.to_integral_value():
        raise PydanticCustomError("quantity", "it should be {expected}", {"expected": expected})
    return int(length)


Quantity = BeforeValidator(_quantity)  # k is a thousand
Dollars = BeforeValidator(_dollars)
Length = BeforeValidator(_length)  # k is 1024, as in a model's "8k context"
