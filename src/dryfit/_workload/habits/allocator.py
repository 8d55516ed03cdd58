"""The habits of PyTorch's allocator, which a trainer's launcher may set."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from dryfit._workload.habits.group import Habits
from dryfit._workload.option import Option
from dryfit._workload.workload import Trainer


@dataclass(frozen=True)
class AllocatorHabits(Habits):
    title = "The allocator"
    expandable_segments: Annotated[
        bool, Option("The launcher sets PYTORCH_ALLOC_CONF=expandable_segments:True, as the axolotl command does.")
    ] = False

    by_trainer: ClassVar[Mapping[Trainer, Mapping[str, Any]]] = {"axolotl": {"expandable_segments": True}}
