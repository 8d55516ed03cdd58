"""The job that is to be planned: its size, its global batch and its limits."""

import math
from collections.abc import Callable
from typing import NamedTuple

from dryfit._base.errors import WorkloadError
from dryfit._commands.plan.result import Goal
from dryfit._lengths.batches import Batches
from dryfit._workload.habits.objective import ObjectiveHabits
from dryfit._workload.mesh import mesh_of
from dryfit._workload.workload import Workload

MAX_GPUS = 1024
_GLOBAL_BATCH_TOKENS = 2**19
_GLOBAL_BATCH_SAMPLES = 256
_ENOUGH_STEPS, _LEAST_GLOBAL_BATCH = 500, 8  # a small job gets a smaller batch, so that it learns something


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


def tokens_per_sample(workload: Workload, batches: Batches | None) -> float | None:
    """Return the tokens that count as a sample's work. In generation they are the new ones."""
    return workload.new_tokens or (batches.mean_tokens if batches else workload.seq)


def samples_in_data(workload: Workload, batches: Batches | None) -> float | None:
    """Return the samples in one pass over --data. GRPO makes several of each prompt."""
    if batches is None or batches.distribution.samples is None:
        return None
    habits = ObjectiveHabits.of(workload)
    for_each_row = habits.generations * habits.iterations if workload.objective == "grpo" else 1
    return batches.distribution.samples * batches.kept_share * for_each_row


def samples_in_job(
    tokens: float | None, samples: float | None, epochs: float, workload: Workload, batches: Batches | None
) -> float | None:
    if tokens is None:
        return samples and samples * epochs
    if (length := tokens_per_sample(workload, batches)) is None:
        raise WorkloadError(f"{workload.model} takes no tokens. Give the job's size with --samples and --epochs.")
    return tokens / length * epochs


def global_batch_of(given: int | None, workload: Workload, pinned: frozenset[str], rows: float | None) -> int | None:
    """Return the rows in a step. The default is a power of two times what was pinned, so that GPUs can share it."""
    if workload.mode != "train":
        if given:
            raise WorkloadError("--global-batch applies to training only. Use --batch.")
        return None
    unit = (workload.micro_batch if "batch" in pinned else 1) * workload.accumulate * mesh_of(workload).replicas
    if given:
        if given % unit:
            raise WorkloadError(
                f"--global-batch {given} is no multiple of {unit}, which --batch, --accumulate and --gpus "
                "make together. Change one of them."
            )
        return given
    if {"batch", "accumulate"} <= pinned:
        return unit
    usual = _GLOBAL_BATCH_TOKENS / workload.seq if workload.seq else _GLOBAL_BATCH_SAMPLES
    doublings = round(math.log2(usual / unit))
    if rows:
        doublings = min(doublings, math.floor(math.log2(max(rows / _ENOUGH_STEPS, _LEAST_GLOBAL_BATCH) / unit)))
    return int(unit * 2 ** max(doublings, 0))
