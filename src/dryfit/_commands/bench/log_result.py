"""The result of reading a plain benchmark log."""

from typing import Literal

from dryfit._results.base import Record, Result


class LoggedRun(Record):
    """One phase of one run. Runs are numbered from 1, since their commands may be the same."""

    run: int
    command: str | None
    caption: str | None
    null_fraction: float | None
    phase: str
    setup_seconds: float | None
    samples: int
    seconds: float
    samples_per_second: float
    microseconds_per_sample: float

    @property
    def label(self) -> str:
        return f"{self.run}. {self.caption or self.command or 'run'}"


class BenchLog(Result):
    format: Literal["dryfit-bench-log"] = "dryfit-bench-log"
    title: str | None
    runs: list[LoggedRun]
