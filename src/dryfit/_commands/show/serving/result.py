"""The result of reading the JSON of `vllm bench serve`, or of SGLang's benchmark."""

from typing import Literal

from pydantic import Field

from dryfit._results.base import Record, Result

Figure = Literal["ttft_seconds", "ttft_seconds_p99", "tpot_seconds", "tpot_seconds_p99", "output_tokens_per_second"]
FIGURE_NAMES: dict[Figure, str] = {
    "ttft_seconds": "time to first token",
    "ttft_seconds_p99": "time to first token, p99",
    "tpot_seconds": "time per output token",
    "tpot_seconds_p99": "time per output token, p99",
    "output_tokens_per_second": "output tokens a second",
}


class ServedCheck(Record):
    """A measured figure beside its prediction. `error` is predicted / measured - 1. A percentile has no range."""

    figure: Figure
    measured: float
    predicted: float
    predicted_low: float | None
    predicted_high: float | None
    error: float
    is_in_range: bool | None


class ServedRun(Record):
    """One run of the benchmark. Runs are numbered from 1. Lengths and latencies are means over the answered requests.

    `set_up` is the metadata that dryfit's own benchmark line stores. `predicted_by` is the saved result or the command
    that `checks` come from.
    """

    run: int
    model: str | None
    date: str | None
    concurrency: int | None
    rate: float | None
    requests: int
    failed_requests: int
    seconds: float
    seq: float
    new_tokens: float
    ttft_seconds: float | None
    ttft_seconds_p99: float | None
    tpot_seconds: float | None
    tpot_seconds_p99: float | None
    output_tokens_per_second: float
    requests_per_second: float
    set_up: dict[str, str] = Field(default_factory=dict)
    predicted_by: str | None = None
    checks: list[ServedCheck] = Field(default_factory=list)

    @property
    def load(self) -> str:
        return load_in_words(self.concurrency, self.rate)


class ServeBench(Result):
    format: Literal["dryfit-serve-bench"] = "dryfit-serve-bench"
    runs: list[ServedRun] = Field(min_length=1)


def load_in_words(concurrency: int | None, rate: float | None) -> str:
    parts = [f"{concurrency:,} user{'s' * (concurrency != 1)}"] if concurrency else []
    parts += [f"{rate:,.4g} requests a second"] if rate else []
    return " and ".join(parts) or "a full queue"


def of_run(run: ServedRun, runs: int, warning: str) -> str:
    """Say which run a warning is about, if there are several."""
    return f"Run {run.run}: {warning}" if runs > 1 else warning
