"""The habits of tensor, sequence, context and expert parallelism."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from dryfit._workload.habits.group import Habits
from dryfit._workload.workload import Trainer


@dataclass(frozen=True)
class SplittingHabits(Habits):
    by_trainer: ClassVar[Mapping[Trainer, Mapping[str, Any]]] = {}
