"""What one measured run says of its prediction, whichever file it came from."""

from collections.abc import Mapping
from typing import NamedTuple


class Pair(NamedTuple):
    predicted: float
    measured: float


class Evidence(NamedTuple):
    """`seconds_by_kind` divides the predicted time, and is empty where the file does not."""

    name: str
    seconds: Pair | None = None
    seconds_by_kind: Mapping[str, float] = {}
    compute_dtype: str = ""
    peak_bytes: Pair | None = None
    capacity_bytes: Pair | None = None
    exhausting_bytes: int = 0  # the predicted peak of a run that ran out of memory
