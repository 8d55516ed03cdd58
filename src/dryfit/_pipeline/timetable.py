"""Orders each stage's actions as torch.distributed.pipelining does, and simulates when each action ends.

With three stages and four micro-batches, forward as digits and backward as letters:

    gpipe   1 2 3 4 . . . . a b c d        1f1b   1 2 3 . . a 4 b . c . d
            . 1 2 3 4 . . a b c d .               . 1 2 . a 3 b 4 c . d .
            . . 1 2 3 4 a b c d . .               . . 1 a 2 b 3 c 4 d . .

Both take as long, but under 1f1b a stage holds the activations of at most one micro-batch for itself and one for each
later stage. Interleaving assigns the chunks to stages in rotation, so that the pipeline fills sooner.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from dryfit._results.base import Record
from dryfit._workload.mesh import mesh_of
from dryfit._workload.workload import ScheduleName, Workload

MAX_SLOTS = 4096


class Slot(Record):
    """One chunk's work on one micro-batch."""

    stage: int
    chunk: int
    microbatch: int
    phase: Literal["forward", "backward"]
    start_seconds: float
    seconds: float


class Action(NamedTuple):
    """One forward or backward pass of one chunk on one micro-batch."""

    chunk: int  # counted over the whole model; it runs on stage `chunk % stages`
    microbatch: int
    is_backward: bool


class PipelineSchedule(NamedTuple):
    """A schedule (gpipe, 1f1b or interleaved) with its counts of stages, chunks and micro-batches."""

    name: ScheduleName
    stages: int
    chunks_per_stage: int
    microbatches: int
    has_backward: bool

    @classmethod
    def of(cls, workload: Workload) -> "PipelineSchedule":
        stages, microbatches = mesh_of(workload).pipeline, workload.micro_batches_per_step
        return cls(workload.schedule or "1f1b", stages, workload.chunks or 1, microbatches, workload.mode == "train")

    @property
    def chunks(self) -> int:
        return self.stages * self.chunks_per_stage

    @property
    def _round_size(self) -> int:
        """Return how many micro-batches go through one chunk before the stage moves to its next chunk."""
        rounds = max(self.microbatches // self.stages, 1) if self.chunks_per_stage > 1 else 1
        return self.microbatches // rounds

    def forwards_before_backward(self, stage: int) -> int:
        """Return how many forward passes a stage runs before its first backward pass."""
        total, later_stages = self.microbatches * self.chunks_per_stage, self.stages - 1 - stage
        if self.name == "gpipe" or not self.has_backward:
            return total
        if self.name == "1f1b":
            return min(later_stages + 1, total)
        return min((self.chunks_per_stage - 1) * self._round_size + 2 * later_stages + 1, total)

    def actions(self, stage: int) -> list[Action]:
        """Return a stage's actions in the order that it runs them."""
        size, own = self._round_size, range(stage, self.chunks, self.stages)
        rounds = [range(first, first + size) for first in range(0, self.microbatches, size)]
        forwards = [Action(chunk, number, False) for numbers in rounds for chunk in own for number in numbers]
        if not self.has_backward:
            return forwards
        backwards = [Action(chunk, number, True) for numbers in rounds for chunk in own[::-1] for number in numbers]
        ahead = self.forwards_before_backward(stage)
        alternating = [action for pair in zip(backwards, forwards[ahead:], strict=False) for action in pair]
        return forwards[:ahead] + alternating + backwards[len(forwards) - ahead :]


def simulate(
    schedule: PipelineSchedule, forward_seconds: Sequence[float], backward_seconds: Sequence[float]
) -> dict[Action, float]:
    """Return the time at which each action ends. An action starts once its stage is free and its input is ready."""
    waiting = [schedule.actions(stage)[::-1] for stage in range(schedule.stages)]
    free_at = [0.0] * schedule.stages
    ends: dict[Action, float] = {}
    woken = [0]
    while woken:
        stage = woken.pop()
        while waiting[stage]:
            chunk, microbatch, is_backward = action = waiting[stage][-1]
            step = -1 if is_backward else 1
            source = Action(chunk - step, microbatch, is_backward)
            if 0 <= source.chunk < schedule.chunks and source not in ends:
                break
            seconds = (backward_seconds if is_backward else forward_seconds)[chunk]
            free_at[stage] = ends[waiting[stage].pop()] = max(free_at[stage], ends.get(source, 0.0)) + seconds
            woken.append((action.chunk + step) % schedule.stages)
    assert not any(waiting), "the schedule has a deadlock"
    return ends


def slots_of(
    schedule: PipelineSchedule,
    ends: dict[Action, float],
    seconds: tuple[Sequence[float], Sequence[float]],
    limit: float = MAX_SLOTS,
) -> list[Slot]:
    """Return the timetable, sorted by stage and then by time. It is empty if it has more than `limit` slots."""
    if len(ends) > limit:
        return []
    slots = [
        Slot(
            stage=chunk % schedule.stages,
            chunk=chunk,
            microbatch=microbatch,
            phase="backward" if is_backward else "forward",
            start_seconds=max(end - seconds[is_backward][chunk], 0.0),
            seconds=seconds[is_backward][chunk],
        )
        for (chunk, microbatch, is_backward), end in ends.items()
    ]
    return sorted(slots, key=lambda slot: slot.stage)
