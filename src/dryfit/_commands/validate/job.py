"""What the processes of a validation hand each other, as files in a private folder."""

from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, Field

from dryfit._base.files import write_atomically
from dryfit._commands.validate.result import Figure, Status
from dryfit._hardware.gpus import Gpu
from dryfit._results.calibration import Calibration
from dryfit._results.machine import Machine


class _Handed(BaseModel):
    def save(self, folder: Path, label: str = "") -> None:
        write_atomically(self._path(folder, label), self.model_dump_json(), clears_folder=False)

    @classmethod
    def load(cls, folder: Path, label: str = "") -> Self:
        return cls.model_validate_json(cls._path(folder, label).read_bytes())

    @classmethod
    def find(cls, folder: Path, label: str = "") -> Self | None:
        return cls.load(folder, label) if cls._path(folder, label).exists() else None

    @classmethod
    def _path(cls, folder: Path, label: str) -> Path:
        return folder / f"{cls.__name__}-{label}.json"


class Job(_Handed):
    """What the user asked for. `deadline` is on the clock of `time.monotonic`, which processes share."""

    names: list[str]
    device: str | None
    gpu: str | None
    hardware: str | None
    deadline: float
    debug: bool


class Refusal(_Handed):
    """Why nothing can be checked."""

    message: str


class Site(_Handed):
    """The device under test. `devices` also has a second one like it, if there is one."""

    machine: Machine
    devices: list[str]
    free_bytes: list[int]  # of each device, in a process that has done nothing yet
    shares_host_memory: bool
    is_in_use: bool = False
    card: dict[str, Any]
    calibration: Calibration | None = None
    assumptions: list[str] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)

    @property
    def gpu(self) -> Gpu:
        return Gpu(**self.card, calibration=self.calibration)


class Claim(NamedTuple):
    """A predicted figure, and the range that the measurement should fall in."""

    predicted: float
    low: float
    high: float


class Finding(_Handed):
    """What is known of one rank of a check. It is saved after each stage, so that a crash loses only the rest."""

    status: Status | Literal["skipped"] = "interrupted"
    reason: str = ""
    model: str = ""
    flags: list[str] = Field(default_factory=list)
    compute_dtype: str = ""
    predicted_peak_bytes: int = 0
    predicted_seconds_by_kind: dict[str, float] = Field(default_factory=dict)
    claims: dict[Figure, Claim] = Field(default_factory=dict)
    measured: dict[Figure, float] = Field(default_factory=dict)
    seconds: list[float] = Field(default_factory=list)
    lost_room: bool = False  # another program took some of the card after the site was described


def rank_label(name: str, rank: int) -> str:
    return f"{name}-{rank}"


def merged_finding(folder: Path, name: str, ranks: int) -> Finding | None:
    """Return a check's finding with the worst figures of its ranks, or None if it never began."""
    findings = [found for rank in range(ranks) if (found := Finding.find(folder, rank_label(name, rank)))]
    if not findings:
        return None
    # A rank that runs out of memory makes the others fail, so the cause comes first.
    order = ("skipped", "out of memory", "failed", "timed out", "interrupted", "done")
    worst = min(findings, key=lambda finding: order.index(finding.status))
    measured = {
        figure: (min if figure == "capacity_bytes" else max)(finding.measured[figure] for finding in findings)
        for figure in worst.measured
        if all(figure in finding.measured for finding in findings)
    }
    return worst.model_copy(update={"measured": measured})
