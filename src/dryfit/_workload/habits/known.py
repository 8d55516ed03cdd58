"""Every habit that --habit can name."""

from dryfit._base.errors import WorkloadError, suggest
from dryfit._workload.habits.adapters import AdapterHabits
from dryfit._workload.habits.allocator import AllocatorHabits
from dryfit._workload.habits.batching import BatchingHabits
from dryfit._workload.habits.fsdp import FsdpHabits
from dryfit._workload.habits.group import Habits
from dryfit._workload.habits.objective import ObjectiveHabits
from dryfit._workload.habits.passes import PassHabits
from dryfit._workload.habits.recomputation import RecomputationHabits
from dryfit._workload.habits.splitting import SplittingHabits
from dryfit._workload.habits.update import UpdateHabits
from dryfit._workload.workload import Workload

GROUPS: tuple[type[Habits], ...] = (
    *(BatchingHabits, PassHabits, RecomputationHabits, ObjectiveHabits),
    *(UpdateHabits, FsdpHabits, SplittingHabits, AllocatorHabits, AdapterHabits),
)
HABITS = {name: declared for group in GROUPS for name, declared in group.declarations().items()}


def check_habits(workload: Workload) -> None:
    """Refuse a --habit whose name is unknown, or whose value is bad."""
    for name in workload.habit_names:
        if name not in HABITS:
            raise WorkloadError(f"--habit has no {name!r}.{suggest(name, HABITS)} docs/habits.md lists the habits.")
    for group in GROUPS:
        group.of(workload)
