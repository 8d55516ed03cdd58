"""The result of `compare`."""

from typing import Literal

from dryfit._results.base import Record, Result


class Ratio(Record):
    """One figure of B divided by A's, where less is better. A figure is None if that side ran out of memory.

    The low-to-high range joins the quartiles of measured timings and the range of a prediction that meets a
    measurement. Two predictions share their errors, so between them it is the ratio itself.
    """

    name: str
    unit: Literal["seconds", "bytes", "flops", "count", "usd", "number"]
    a: float | None
    b: float | None
    ratio: float | None
    ratio_low: float | None
    ratio_high: float | None
    is_regression: bool


class Comparison(Result):
    """The ratios between two results.

    `workload` is B's. `failed` is None without a threshold.
    """

    format: Literal["dryfit-comparison"] = "dryfit-comparison"
    a: str
    b: str
    fail_over: float | None
    failed: bool | None
    rows: list[Ratio]
