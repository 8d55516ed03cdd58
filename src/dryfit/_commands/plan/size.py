"""A job's size and global batch, from the flags, a config file and the data."""

import math
from typing import NamedTuple

from dryfit._base.errors import WorkloadError
from dryfit._lengths.batches import Batches
from dryfit._predict.session import ModelSession
from dryfit._predict.uneven import is_uneven
from dryfit._trainer_configs.duration import duration_of
from dryfit._trainer_configs.requests import global_batch_of
from dryfit._workload.habits.objective import ObjectiveHabits
from dryfit._workload.mesh import mesh_of
from dryfit._workload.objectives import rows_per_sample
from dryfit._workload.workload import Workload

_GLOBAL_BATCH_TOKENS = 2**19
_GLOBAL_BATCH_SAMPLES = 256
_ENOUGH_STEPS, _LEAST_GLOBAL_BATCH = 500, 8  # a small job gets a smaller batch, so that it learns something


class AskedSize(NamedTuple):
    """The flags that say how large the job is."""

    tokens: float | None
    samples: float | None
    epochs: float | None
    global_batch: int | None
    has_budget: bool
    has_deadline: bool

    def check(self, *, may_be_implied: bool) -> None:
        """Refuse flags that contradict each other, or that need a size where nothing can give one."""
        has_size = self.tokens or self.samples or may_be_implied
        if self.tokens and self.samples:
            raise WorkloadError("--tokens and --samples both give the job's size. Keep one.")
        if self.epochs and not has_size:
            raise WorkloadError("--epochs needs the size of one epoch. Add --samples or --tokens, or --data.")
        if self.has_deadline and not (has_size or self.has_budget):
            raise WorkloadError("--deadline needs the job's size. Add --samples, --tokens or --budget, or --data.")


class JobSize(NamedTuple):
    samples: float | None  # in all epochs
    global_batch: int | None  # in rows, which may pack several samples
    assumptions: list[str]


def size_of(asked: AskedSize, session: ModelSession, workload: Workload) -> JobSize:
    """Return the size. The flags come first, then a config's steps, and then its epochs over the data."""
    batches = session.batches(workload) if is_uneven(workload) else None
    samples_per_row, duration = batches.samples_per_row if batches else 1, duration_of(session.config)
    has_file = session.config is not None and session.config.main is not None and workload.mode == "train"
    gpus, in_file = _global_batch_in_file(session)
    global_batch, notes = asked.global_batch or (in_file if has_file else None), []
    if global_batch and not asked.global_batch:
        notes.append(f"The global batch stays {global_batch}, as in the file at --gpus {gpus}; --global-batch sets it")

    samples = asked.samples and asked.samples * (asked.epochs or 1)
    if asked.tokens:
        if (length := tokens_per_sample(workload, batches)) is None:
            raise WorkloadError(f"{workload.model} takes no tokens. Give the job's size with --samples and --epochs.")
        samples = asked.tokens / length * (asked.epochs or 1)
    elif not samples and has_file and duration.steps and not asked.epochs:
        samples = duration.steps * in_file * samples_per_row
        notes.append(f"The job is the file's {duration.steps:,} steps")
    elif not samples and batches and batches.distribution.samples:
        epochs = asked.epochs or duration.epochs
        samples = epochs * batches.distribution.samples * batches.kept_share * _samples_per_prompt(workload)
        notes.append(
            f"The job is {epochs:g} epoch{'' if epochs == 1 else 's'} of {workload.data}; --epochs changes that"
        )
    asked.check(may_be_implied=bool(samples))

    chosen = _global_batch(global_batch, workload, session.pinned, samples and samples / samples_per_row)
    if chosen and not global_batch and not {"batch", "accumulate"} <= session.pinned:
        notes.append(f"The global batch of {chosen} is a usual one for this job; --global-batch sets yours")
    return JobSize(samples, chosen, notes)


def _global_batch_in_file(session: ModelSession) -> tuple[int, int]:
    """Return a count of GPUs and the global batch on them. A file that shards, and has no count, fills a machine."""
    workload, config = session.workload, session.config
    if not {"batch", "accumulate"} <= session.pinned:  # one of them alone is made up for by the other
        workload = workload.replace(batch=session.base.batch, accumulate=session.base.accumulate)
    gpus, rows = mesh_of(workload).gpus, global_batch_of(workload)
    if config is None or not config.is_count_assumed or workload.offload or config.has_global_batch:
        return gpus, rows
    copies = max(workload.gpus_per_node // gpus, 1)
    return gpus * copies, rows * copies


def tokens_per_sample(workload: Workload, batches: Batches | None) -> float | None:
    """Return the tokens that count as a sample's work. In generation they are the new ones."""
    length = workload.new_tokens or (batches.mean_tokens if batches else workload.seq)
    return length and length * rows_per_sample(workload)


def _samples_per_prompt(workload: Workload) -> int:
    habits = ObjectiveHabits.of(workload)
    return habits.generations * habits.iterations if workload.objective == "grpo" else 1


def _global_batch(given: int | None, workload: Workload, pinned: frozenset[str], rows: float | None) -> int | None:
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
