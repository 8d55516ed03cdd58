"""The habits of gradients and the optimizer's step, DeepSpeed's settings among them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from dryfit._workload.habits.group import Habits
from dryfit._workload.workload import Trainer


@dataclass(frozen=True)
class UpdateHabits(Habits):
    by_trainer: ClassVar[Mapping[Trainer, Mapping[str, Any]]] = {}
