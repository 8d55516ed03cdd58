"""The result of `run`."""

from typing import Literal

from dryfit._commands.memory.result import Memory
from dryfit._results.base import Record
from dryfit._results.speed import Bound


class SourceLine(Record):
    """A line of the user's code. `file` is relative to the working folder if it lies under it."""

    file: str
    line: int
    code: str


class HeldLine(SourceLine):
    """A line with the bytes that it allocated which are alive at the peak. `holds` splits them by role."""

    bytes: int
    holds: dict[str, int]


class GrowingLine(SourceLine):
    """A line that adds to memory in every step. With a `variable` it keeps the tensors, and without it makes them."""

    variable: str | None
    bytes_per_step: int | None


class Sync(SourceLine):
    """A line at which the host waits for the GPU, so many times in a step."""

    count: int


class Branch(SourceLine):
    """A line at which a stand-in for a value on the GPU decided what ran next."""

    value: str


class FileChange(Record):
    path: str
    action: str


class OnGpu(Record):
    """The same run on one kind of GPU. The prices are those of the cheapest offer with enough of them."""

    gpu: str
    fits: bool
    peak_reserved_bytes: int
    step_seconds: float
    step_seconds_low: float
    step_seconds_high: float
    provider: str | None
    usd_per_hour: float | None
    usd_per_thousand_steps: float | None


class DryRun(Memory):
    """A dry run. The times are of the last step, or of the whole script if `steps` is 0."""

    format: Literal["dryfit-run"] = "dryfit-run"  # type: ignore[assignment]
    argv: list[str]
    rank: int
    params: int
    trainable_params: int
    step_seconds: float
    step_seconds_low: float
    step_seconds_high: float
    bound: Bound
    seconds_by_phase: dict[str, float]
    startup_seconds: float | None  # of the GPU's work up to the end of the first step
    startup_peak_allocated_bytes: int | None
    steady_peak_allocated_bytes: int | None
    growth_bytes_per_step: int
    out_of_memory_step: int | None
    lines: list[HeldLine]
    growing_lines: list[GrowingLine]
    syncs: list[Sync]
    branches: list[Branch]
    would_write: list[FileChange]
    skipped_commands: list[str]
    on_gpus: list[OnGpu]
    max_argument: str | None = None
    max_value: int | None = None
    sources: dict[str, str]  # the text of each file that a line is in, as it was when it ran
