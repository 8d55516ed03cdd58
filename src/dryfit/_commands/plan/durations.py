"""Reads a duration such as 90m or 1d12h as hours."""

import re
from typing import Annotated

from pydantic import BeforeValidator, Field, ValidateAs
from pydantic_core import PydanticCustomError

_UNITS = {"m min mins minute minutes": 1 / 60, "h hr hrs hour hours": 1, "d day days": 24, "w week weeks": 168}
_HOURS_IN = {"": 1.0} | {name: hours for names, hours in _UNITS.items() for name in names.split()}


def _in_hours(value: object) -> object:
    if not isinstance(value, str):
        return value
    parts = re.findall(r"(\d*\.?\d+)\s*([a-z]*)|\S", value.lower())
    is_readable = parts and all(number and unit in _HOURS_IN for number, unit in parts)
    if not is_readable or (len(parts) > 1 and any(not unit for _, unit in parts)):
        raise PydanticCustomError("duration", "it should be hours, or a time such as 90m, 36h, 3d or 1d12h")
    return sum(float(number) * _HOURS_IN[unit] for number, unit in parts)


# In an option's annotation, these turn a number or a text into hours.
Hours = ValidateAs(Annotated[float, Field(gt=0, le=1e9), BeforeValidator(_in_hours)], float)  # type: ignore[arg-type]
HoursOrZero = ValidateAs(Annotated[float, Field(ge=0, le=1e3), BeforeValidator(_in_hours)], float)  # type: ignore[arg-type]
