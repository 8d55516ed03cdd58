"""A stage's micro-batches in the order of its schedule, each with activations of its own."""

from dryfit._ir.program import Part
from dryfit._ir.trace import LIFETIME, Op
from dryfit._pipeline.stages import HAND_OVER
from dryfit._pipeline.timetable import Order, Turn
from dryfit._transform.editing import Edit, renamed

_LISTED_MICROBATCHES = 64  # past these, one block stands for all of a micro-batch's activations


def scheduled_passes(edit: Edit, first: list[Op], accumulating: list[Op], order: Order, stage: int) -> list[Part]:
    """Enough of the schedule to reach its peak. It is for the memory replay, and not for timing."""
    order = _shortened(order, stage)
    fresh, later = _by_turn(first, order, stage), _by_turn(accumulating, order, stage)
    kept = {chunk: _kept(edit, ops) for (chunk, is_backward), ops in fresh.items() if not is_backward}
    names: dict[tuple[int, int], dict[int, int]] = {}
    gathered = {chunk: _left_gathered(edit, ops) for (chunk, is_backward), ops in fresh.items() if not is_backward}
    resharded: set[int] = set()  # the chunks whose last turn was a backward
    parts = []
    for chunk, number, is_backward in order.turns(stage):
        # The peak is among the first and the last turns. In between, only what is kept matters.
        is_whole = order.chunks_per_stage > 1 or number < 2 or number >= order.microbatches - 3
        if not is_backward:
            sizes = {storage: edit.storages[storage].nbytes for storage in kept[chunk]}
            if not is_whole and number >= _LISTED_MICROBATCHES:
                sizes = {-1: sum(sizes.values())}
            names[chunk, number] = {storage: edit.new_storage(size, "activation") for storage, size in sizes.items()}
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


def _shortened(order: Order, stage: int) -> Order:
    """Once forward and backward alternate, further micro-batches repeat what has been."""
    if order.chunks_per_stage == 1:
        return order._replace(microbatches=min(order.microbatches, order.forwards_before_backward(stage) + 2))
    is_regular = order.microbatches % order.stages == 0
    return order._replace(microbatches=min(order.microbatches, 3 * order.stages)) if is_regular else order


def _by_turn(ops: list[Op], order: Order, stage: int) -> dict[tuple[int, bool], list[Op]]:
    chunks = range(stage, order.chunks, order.stages)
    turns = [Turn(chunk, 0, False) for chunk in chunks] + [Turn(chunk, 0, True) for chunk in chunks[::-1]]
    ends = [index + 1 for index, op in enumerate(ops) if op.kernel is HAND_OVER]
    spans = zip(turns, [0, *ends], [*ends[:-1], len(ops)], strict=False)
    return {(turn.chunk, turn.is_backward): ops[start:end] for turn, start, end in spans}


def _left_gathered(edit: Edit, forward: list[Op]) -> tuple[int, ...]:
    """Return the weights that FSDP keeps whole from a forward to its backward: those outside the blocks."""
    freed = {storage for op in forward for storage in op.frees}
    made = (storage for op in forward for storage in op.allocates if storage not in freed)
    return tuple(storage for storage in made if edit.storages[storage].role == "weight")


def _kept(edit: Edit, forward: list[Op]) -> list[int]:
    """What a forward leaves for its backward. Weights that FSDP has gathered serve every micro-batch."""
    freed = {storage for op in forward for storage in op.frees}
    made = (storage for op in forward for storage in op.allocates if storage not in freed)
    return [
        storage for storage in made if edit.storages[storage].role != "weight" and not edit.storages[storage].stream
    ]
