"""The description of a benchmark to run."""

from typing import NamedTuple

from dryfit._commands.bench.result import BenchPhase
from dryfit._models.model_spec import ModelSpec
from dryfit._workload.workload import Workload


class Case(NamedTuple):
    """One configuration in a sweep."""

    workload: Workload
    variant: str
    lengths: tuple[int, ...] = ()  # of each of uniskip's sentences
    cuts: tuple[str, ...] = ()  # of a pipeline
    weight_bytes: int = 0  # these two are predicted, for all the processes together
    pass_bytes: int = 0

    @property
    def null_fraction(self) -> float | None:
        padded = len(self.lengths) * (self.workload.seq or 0)
        return (padded - sum(self.lengths)) / padded if padded else None


class BenchJob(NamedTuple):
    spec: ModelSpec
    cases: list[Case]
    phases: list[BenchPhase]
    device: str | None
    budget_seconds: float
    layers: bool
