"""Turns a log into a trace's ops and storages."""

from dryfit._capture.assumptions import Assumed
from dryfit._capture.log import Log
from dryfit._ir.trace import BACKWARD_PHASES, Op, Role, Storage

# Autograd runs these in place when it owns the operand, but never while a dispatch mode is watching.
_IN_PLACE_UNWATCHED = frozenset({"aten.add", "aten.index_put", "aten.scatter", "aten.scatter_add", "aten.index_add"})


def restore_in_place_ops(log: Log) -> None:
    """Rewrite the backward ops that autograd would have run in place, had no dispatch mode been active."""
    reused: dict[int, int] = {}
    viewed: set[int] = set()  # a view's base is a second owner
    for op in log.ops:
        if reused:
            op.reads, op.writes, op.frees = (
                tuple(reused.get(storage, storage) for storage in storages)
                for storages in (op.reads, op.writes, op.frees)
            )
        if op.phase not in BACKWARD_PHASES:
            continue
        if op.kernel.trait == "view":
            viewed.update(op.writes)
        elif op.phase == "backward" and op.kernel.name in _IN_PLACE_UNWATCHED and _could_reuse_operand(op, log):
            if op.kernel.name == "aten.add" and op.reads[0] in viewed:
                continue
            output, operand = op.writes[0], op.reads[0]
            reused[output] = operand
            op.frees = tuple(operand if storage == output else storage for storage in op.frees if storage != operand)
            op.writes, op.allocates = (operand,), ()
            if output in log.roles:
                log.roles[operand] = log.roles[output]


def _could_reuse_operand(op: Op, log: Log) -> bool:
    if not op.allocates or op.reads[0] not in op.frees or op.reads.count(op.reads[0]) > 1:
        return False
    operand, output = op.kernel.inputs[0], op.kernel.outputs[0]
    is_whole = operand.nbytes == log.storage_bytes[op.reads[0]] == log.storage_bytes[op.writes[0]]
    return is_whole and operand.shape == output.shape and operand.dtype == output.dtype


def drop_unused_outside_parameters(log: Log) -> None:
    """Drop the outside parameters that no op computed with: the model only handled them, so they are no weights."""
    if log.outside_parameters:
        used = {storage for op in log.ops if op.kernel.trait != "view" for storage in op.reads}
        for parameter in log.outside_parameters:
            if parameter.storage not in used:
                log.storage_bytes[parameter.storage] = 0
        log.outside_parameters = [parameter for parameter in log.outside_parameters if parameter.storage in used]
    if not log.outside_parameters:
        log.assumed.pop(Assumed.OUTSIDE_WEIGHTS, None)


def storages_of(log: Log) -> list[Storage]:
    """Return the storages with their roles. An activation is what forward, or a recomputation, leaves for backward."""
    roles: dict[int, Role] = dict.fromkeys(log.resident, "buffer")
    awaiting_backward: set[int] = set()
    for op in log.ops:
        if op.phase in ("forward", "recompute"):
            awaiting_backward.update(op.allocates)
            awaiting_backward.difference_update(op.frees)
        elif op.phase == "backward" and awaiting_backward:
            roles |= dict.fromkeys(awaiting_backward, "activation")
            awaiting_backward.clear()
    roles |= log.roles
    return [Storage(nbytes, roles.get(storage, "temporary")) for storage, nbytes in enumerate(log.storage_bytes)]
