"""The job that is to be planned: its size, its global batch and its limits."""

from collections.abc import Callable
from typing import NamedTuple

from dryfit._commands.plan.result import Goal
from dryfit._workload.workload import Workload

MAX_GPUS = 1024


class Job(NamedTuple):
    """What is to be planned. `workload` is as asked, with what the model decides filled in.

    `pinned` names the options that were given. With a budget and no `samples`, the job is whatever the budget buys.
    """

    workload: Workload
    pinned: frozenset[str]
    global_batch: int | None
    samples: float | None
    by: Goal = "cost"
    budget_usd: float | None = None
    deadline_hours: float | None = None
    max_gpus: int = MAX_GPUS
    data_parallel_only: bool = False
    is_on_own_machine: bool = False  # probably: the card and the count are named, and nothing speaks of renting
    may_chunk_loss: bool = False
    startup_hours: float | None = None  # None takes the allowance
    download_bytes: int = 0
    checkpoint_bytes: int = 0
    host_bytes: Callable[[Workload], int] | None = None  # that a workload needs on each machine, where that is known
    is_language_model: bool = False
    experts: int = 0  # in each layer of a mixture
    given: Workload | None = None  # with the GPUs that a config file has, which `workload` leaves to the search

    @property
    def as_given(self) -> Workload:
        return self.given or self.workload

    def host_bytes_of(self, workload: Workload) -> int:
        return self.host_bytes(workload) if self.host_bytes else 0
