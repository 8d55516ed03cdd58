"""Moves what the blocks keep for backward to pinned host memory, as hooks on saved tensors do."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from dryfit._ir.module_tree import ROOT, blocks_of_modules
from dryfit._ir.trace import BACKWARD_PHASES, EXIT, HOST, LIFETIME, NO_CALL, Op, Trace
from dryfit._transform.editing import Edit, renamed
from dryfit._transform.offload import copied
from dryfit._workload.habits.fsdp import FsdpHabits

# These two are the defaults of TRL's OffloadActivations, which axolotl uses too.
_LEAST_BYTES = 1024
_STASHED_TENSORS = 5  # that stay on the GPU while their copies are under way
_RELOAD_STREAM = 3


class _Saved(NamedTuple):
    """A storage that one block keeps for its own backward, with the indices of the ops that bound its uses."""

    storage: int
    saved_at: int
    dropped_at: int  # after which no variable of forward refers to it
    first_in_backward: int
    last_in_backward: int
    is_checkpoint: bool  # the input of a block that is recomputed
    saves: int  # by different ops, for each of which a hook runs


def offload_activations(trace: Trace) -> Trace:
    """Apply --offload activations. What lies outside the blocks, such as the loss, stays on the GPU."""
    if "activations" not in trace.workload.offload:
        return trace
    habits, blocks = FsdpHabits.of(trace.workload), _block_of_each_op(trace)
    moves_all = habits.offloaded_activations == "all"
    by_block: defaultdict[int, list[_Saved]] = defaultdict(list)
    for saved in _saved_by_blocks(trace, blocks):
        # With streams, TRL's hook leaves a tensor on the GPU if it meets it a second time.
        if saved.is_checkpoint or (moves_all and not (habits.offload_streams and saved.saves > 1)):
            by_block[blocks[saved.saved_at]].append(saved)
    if not by_block:
        cause = "no repeated blocks" if moves_all else "no recomputed blocks; add --checkpointing"
        return replace(trace, warnings=(*trace.warnings, f"No activations are offloaded, since the model has {cause}"))

    edit, ops, reloaded = Edit(trace), list(trace.ops), dict[int, int]()
    for own in by_block.values():
        reloaded |= _move(edit, sorted(own, key=lambda saved: saved.saved_at), blocks, habits.offload_streams)
    ops = [renamed(op, reloaded) if op.phase in BACKWARD_PHASES else op for op in ops]
    are_inputs = all(saved.is_checkpoint for own in by_block.values() for saved in own)
    what = "The inputs of recomputed blocks wait" if are_inputs else "What the blocks keep for backward waits"
    how = "beside the computation" if habits.offload_streams else "while the GPU waits"
    return edit.finish(ops).assuming(f"{what} in pinned host memory, copied {how}")


def _block_of_each_op(trace: Trace) -> list[int]:
    """Return each op's block. Ops of no module's call belong with the op before them, within a phase."""
    of_module, blocks, previous = blocks_of_modules(trace), list[int](), None
    for op in trace.ops:
        is_between = op.call == NO_CALL and op.kernel.trait == "marker" and previous and previous.phase == op.phase
        blocks.append(blocks[-1] if is_between else of_module[trace.module_of(op)])
        previous = op
    return blocks


def _saved_by_blocks(trace: Trace, blocks: list[int]) -> list[_Saved]:
    made: dict[int, int] = {}
    uses: tuple[defaultdict[int, list[int]], ...] = (defaultdict(list), defaultdict(list))  # in forward and backward
    recomputed = set()
    for index, op in enumerate(trace.ops):
        is_backward = op.phase in BACKWARD_PHASES
        if not is_backward:
            made.update(dict.fromkeys(op.allocates, index))
        elif op.phase == "recompute" and (trace.workload.checkpointing or trace.workload.recompute):
            recomputed.add(blocks[index])
        for storage in {*op.reads, *op.writes, *op.frees} - {HOST}:
            uses[is_backward][storage].append(index)

    found = []
    for storage, made_at in made.items():
        forward, backward = uses[False].get(storage), uses[True].get(storage)
        stored = trace.storages[storage]
        if not (forward and backward) or stored.role != "activation" or stored.gpu_bytes < _LEAST_BYTES:
            continue
        block = blocks[backward[0]]
        if block == ROOT or any(blocks[index] != block for index in (forward[-1], *backward)):
            continue
        is_input = blocks[made_at] != block
        # A recomputed block holds what else it keeps by itself, where no hook sees it.
        if is_input or block not in recomputed:
            saved_at = next(index for index in forward if blocks[index] == block)
            dropped_at = _end_of_scope(trace, blocks, made_at, forward[-1])
            readers = (trace.ops[index] for index in backward if storage in trace.ops[index].reads)
            saves = (
                1 if block in recomputed else max(len({op.node for op in readers if op.kernel.trait != "marker"}), 1)
            )
            found.append(_Saved(storage, saved_at, dropped_at, backward[0], backward[-1], block in recomputed, saves))
    return found


def _move(edit: Edit, own: list[_Saved], blocks: list[int], has_streams: bool) -> dict[int, int]:
    """Add one block's copies, and return the storage that each tensor has once it is back."""
    ops, block, reloaded = edit.trace.ops, blocks[own[0].saved_at], {}
    for number, saved in enumerate(own):
        nbytes = edit.storages[saved.storage].nbytes
        on_host = tuple(edit.new_storage(nbytes, "activation", device="pinned") for _ in range(saved.saves))
        back = reloaded[saved.storage] = edit.new_storage(nbytes, "activation", _RELOAD_STREAM if has_streams else 0)

        place, released_at = ops[saved.saved_at], saved.dropped_at
        copy = copied(place, "to_host", nbytes * saved.saves, overlaps=has_streams, writes=on_host, allocates=on_host)
        edit.after[saved.saved_at].append(copy)
        if has_streams:
            pushed_out_at = own[min(number + _STASHED_TENSORS, len(own) - 1)].saved_at
            is_among_last = number + _STASHED_TENSORS >= len(own)
            released_at = _end_of(block, blocks, ops, released_at) if is_among_last else max(released_at, pushed_out_at)
        edit.after[released_at].append(ops[released_at].beside(LIFETIME, reads=on_host, frees=(saved.storage,)))

        # The host runs ahead, so a checkpoint's copy has one block's backward to hide behind. Any other has one op's.
        overlaps, place = has_streams and saved.is_checkpoint, ops[saved.first_in_backward]
        copy = copied(place, "to_gpu", nbytes * saved.saves, overlaps=overlaps, writes=on_host, allocates=(back,))
        edit.before[saved.first_in_backward].append(copy)
        place = ops[saved.last_in_backward]
        edit.after[saved.last_in_backward].append(place.beside(LIFETIME, reads=on_host, frees=on_host))
    return reloaded


def _end_of_scope(trace: Trace, blocks: list[int], made_at: int, used_at: int) -> int:
    """Return the op that ends the innermost module that makes and uses a tensor, whose variable may hold it."""
    ops, outer = trace.ops, set(trace.lineage(trace.module_of(trace.ops[made_at])))
    scope = next(module for module in trace.lineage(trace.module_of(ops[used_at])) if module in outer)
    end = _end_of(blocks[used_at], blocks, ops, used_at)
    return next((i for i in range(used_at, end) if ops[i].kernel is EXIT and trace.module_of(ops[i]) == scope), end)


def _end_of(block: int, blocks: list[int], ops: list[Op], index: int) -> int:
    """Return the last op of the block's forward, given one of its ops."""
    while blocks[index + 1] == block and ops[index + 1].phase == ops[index].phase:
        index += 1
    return index
