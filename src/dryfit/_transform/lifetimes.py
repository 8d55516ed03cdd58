"""Moves the frees of a pass whose ops a rewrite has added, dropped or reordered."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from dryfit._ir.trace import ENTER, EXIT, HOST, LIFETIME, Op, Trace
from dryfit._transform.editing import Edit

WORKING_ROLES = ("activation", "temporary")


def without_work(op: Op) -> list[Op]:
    """Return what is left of an op that does not run: the place where some storages die."""
    return [op.beside(LIFETIME, frees=op.frees)] if op.frees else []


def last_uses(ops: list[Op]) -> dict[int, int]:
    """Return the index of the last op that needs each storage. To be passed to a module is no use."""
    last = {
        storage: index
        for index, op in enumerate(ops)
        if op.kernel is not ENTER and op.kernel is not EXIT
        for storage in op.reads + op.writes + op.allocates
    }
    last.pop(HOST, None)
    return last


def with_lifetimes(
    edit: Edit, ops: list[Op], shortened: Collection[int] = (), needed_until: Mapping[int, int] | None = None
) -> Trace:
    """Return the trace of these ops, in which no storage dies before its last use, or before `needed_until` says.

    Those in `shortened` die right then. The others die no earlier than the last op that frees them now.
    """
    last, needed_until = last_uses(ops), needed_until or {}
    existing = {*edit.trace.resident, *(storage for op in ops for storage in op.allocates)}
    earliest = {storage: index for index, op in enumerate(ops) for storage in op.frees} | dict.fromkeys(shortened, 0)
    dying: defaultdict[int, list[int]] = defaultdict(list)
    for storage, index in earliest.items():
        if storage in existing:
            dying[max(index, last.get(storage, 0), needed_until.get(storage, 0))].append(storage)
    result = []
    for index, op in enumerate(ops):
        frees = tuple(dying.get(index, ()))
        if frees != op.frees:
            op = op.copy()
            op.frees = frees
        result.append(op)
    _update_roles(edit, result)
    return replace(edit.trace, ops=result, storages=edit.storages, labels=edit.labels)


def _update_roles(edit: Edit, ops: list[Op]) -> None:
    """An activation is what forward, or a recomputation, leaves for backward."""
    waiting: set[int] = set()
    kept: set[int] = set()
    for op in ops:
        if op.phase == "backward":
            kept |= waiting
            waiting.clear()
        else:
            waiting.update(op.allocates)
            waiting.difference_update(op.frees)
    for storage in (storage for op in ops if op.phase != "backward" for storage in op.allocates):
        old = edit.storages[storage]
        if old.role in WORKING_ROLES and (old.role == "activation") != (storage in kept):
            edit.storages[storage] = old._replace(role="activation" if storage in kept else "temporary")
