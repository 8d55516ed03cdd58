"""Lays out a stage's micro-batches in the order of its schedule, each with its own activations."""

from dryfit._ir.program import Part
from dryfit._ir.trace import LIFETIME, Op, Storage
from dryfit._pipeline.stages import HAND_OVER
from dryfit._pipeline.timetable import Action, PipelineSchedule
from dryfit._transform.editing import Edit, renamed

_LISTED_MICROBATCHES = 64  # past these, one block stands for all of a micro-batch's activations


def scheduled_passes(
    edit: Edit, first: list[Op], accumulating: list[Op], schedule: PipelineSchedule, stage: int
) -> list[Part]:
    """Return enough of a stage's schedule to reach its peak memory. The result suits the replay, and not timing."""
    schedule = _shortened(schedule, stage)
    fresh, later = _ops_by_action(first, schedule, stage), _ops_by_action(accumulating, schedule, stage)
    kept = {chunk: _saved_for_backward(edit, ops) for (chunk, is_backward), ops in fresh.items() if not is_backward}
    names: dict[tuple[int, int], dict[int, int]] = {}
    gathered = {chunk: _left_gathered(edit, ops) for (chunk, is_backward), ops in fresh.items() if not is_backward}
    resharded: set[int] = set()  # the chunks whose last action was a backward
    parts = []
    for chunk, number, is_backward in schedule.actions(stage):
        # The peak is among the first and the last actions. In between, only what is kept matters.
        is_whole = schedule.chunks_per_stage > 1 or number < 2 or number >= schedule.microbatches - 3
        if not is_backward:
            saved = {storage: edit.storages[storage] for storage in kept[chunk]}
            if not is_whole and number >= _LISTED_MICROBATCHES:
                merged = Storage(sum(each.gpu_bytes for each in saved.values()), "activation")
                saved = {-1: merged} | {storage: each for storage, each in saved.items() if each.device != "gpu"}
            names[chunk, number] = {
                storage: edit.new_storage(each.nbytes, "activation", device=each.device)
                for storage, each in saved.items()
            }
        own = names[chunk, number]
        if is_whole:
            if is_backward and chunk in resharded and gathered[chunk]:
                parts.append(Part([Op(LIFETIME, "backward", allocates=gathered[chunk])]))
            (resharded.add if is_backward else resharded.discard)(chunk)
            parts.append(Part([renamed(op, own) for op in (later if number else fresh)[chunk, is_backward]]))
        elif is_backward:
            parts.append(Part([Op(LIFETIME, "backward", frees=tuple(own.values()))]))
        else:
            parts.append(Part([Op(LIFETIME, "forward", allocates=tuple(own.values()))]))
    return parts


def _shortened(schedule: PipelineSchedule, stage: int) -> PipelineSchedule:
    """Drop the micro-batches that only repeat the steady state, in which forward and backward alternate."""
    if schedule.chunks_per_stage == 1:
        return schedule._replace(microbatches=min(schedule.microbatches, schedule.forwards_before_backward(stage) + 2))
    is_regular = schedule.microbatches % schedule.stages == 0
    return schedule._replace(microbatches=min(schedule.microbatches, 3 * schedule.stages)) if is_regular else schedule


def _ops_by_action(ops: list[Op], schedule: PipelineSchedule, stage: int) -> dict[tuple[int, bool], list[Op]]:
    """Split a stage's ops at the hand-over markers. The keys are (chunk, is_backward)."""
    chunks = range(stage, schedule.chunks, schedule.stages)
    actions = [Action(chunk, 0, False) for chunk in chunks] + [Action(chunk, 0, True) for chunk in chunks[::-1]]
    ends = [index + 1 for index, op in enumerate(ops) if op.kernel is HAND_OVER]
    spans = zip(actions, [0, *ends], [*ends[:-1], len(ops)], strict=False)
    return {(action.chunk, action.is_backward): ops[start:end] for action, start, end in spans}


def _left_gathered(edit: Edit, forward: list[Op]) -> tuple[int, ...]:
    """Return what FSDP keeps from a forward for its backward: weights outside the blocks, and a prefetched unit."""
    freed = {storage for op in forward for storage in op.frees}
    made = (storage for op in forward for storage in op.allocates if storage not in freed)
    return tuple(s for s in made if edit.storages[s].role == "weight" or edit.storages[s].stream)


def _saved_for_backward(edit: Edit, forward: list[Op]) -> list[int]:
    """Return the storages that a forward pass keeps for its backward.

    Weights that FSDP has gathered are left out, since all micro-batches share them.
    """
    freed = {storage for op in forward for storage in op.frees}
    made = (storage for op in forward for storage in op.allocates if storage not in freed)
    return [
        storage for storage in made if edit.storages[storage].role != "weight" and not edit.storages[storage].stream
    ]
