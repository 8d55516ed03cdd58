"""A figure by which two results are compared."""

from typing import Any, NamedTuple


class Metric(NamedTuple):
    """One comparable value, or None if the run was out of memory. `low` and `high` are factors that give its range."""

    unit: Any
    value: float | None
    low: float = 1.0
    high: float = 1.0
    is_measured: bool = False


Pairs = dict[str, tuple[Metric, Metric]]
