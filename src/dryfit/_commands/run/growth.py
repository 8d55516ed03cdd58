"""Finds the memory that a script's loop adds in every step, and the step at which that runs out."""

from collections import Counter
from itertools import pairwise

from dryfit._estimate.allocator import rounded_bytes
from dryfit._ir.script_record import ScriptRecord
from dryfit._ir.trace import Trace

# A leak that takes longer to fill the GPU is only warned of, since most end with their epoch.
FIT_HORIZON_STEPS = 1000
_SURE_GROWTH_BYTES = 2**20  # less than this, seen only once, is more likely a metric that was made late


def growth_by_line(trace: Trace, record: ScriptRecord) -> Counter[int]:
    """Return the bytes that each line leaves behind in every step after the first, by the line's index."""
    changes = []
    for start, end in list(pairwise(record.step_ends))[-2:]:
        change: Counter[int] = Counter()
        for op in trace.ops[start:end]:
            for storages, sign in ((op.allocates, 1), (op.frees, -1)):
                for storage in storages:
                    change[record.storage_lines[storage]] += sign * rounded_bytes(trace.storages[storage].nbytes)
        changes.append(change)
    if not changes or min(change.total() for change in changes) <= 0:
        return Counter()
    if len(changes) == 1 and changes[0].total() < _SURE_GROWTH_BYTES:
        return Counter()
    # Batches of uneven length move every line's bytes. Only a leak also leaves more tensors alive.
    counts = [
        sum(len(op.allocates) - len(op.frees) for op in trace.ops[start:end])
        for start, end in pairwise(record.step_ends)
    ]
    if min(counts[-2:]) <= 0 and changes[0] != changes[-1]:
        return Counter()
    return changes[0] & changes[-1]


def out_of_memory_step(steps: int, headroom_bytes: int, growth_bytes: int) -> int | None:
    return steps + max(headroom_bytes, 0) // growth_bytes + 1 if growth_bytes and headroom_bytes >= 0 else None
