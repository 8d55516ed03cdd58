"""Finds the host memory that one rank's offloading takes."""

from collections import Counter

from dryfit._ir.offload import pinned_bytes
from dryfit._ir.program import Program


def offloaded_bytes(program: Program) -> int:
    """Return the most that a rank's tensors take on the host at once.

    torch rounds pinned memory up to a power of two. It keeps each block that is freed, for a request of the same size.
    """
    storages = program.trace.storages
    on_host = {number for number, storage in enumerate(storages) if storage.device != "gpu" and storage.nbytes}
    if not on_host:
        return 0
    live, spare_blocks = set[int](), Counter[int]()
    held_bytes = peak_bytes = 0
    steps = program.recorded_steps or [part.ops for part in (*program.first_step, *program.later_step)]
    events = [(program.trace.resident, ()), *((op.allocates, op.frees) for ops in steps for op in ops)]
    for allocated, freed in events:
        for number in on_host.intersection(allocated) - live:
            live.add(number)
            nbytes = storages[number].nbytes
            if storages[number].device == "pinned" and spare_blocks[nbytes := pinned_bytes(nbytes)]:
                spare_blocks[nbytes] -= 1
            else:
                held_bytes += nbytes
        peak_bytes = max(peak_bytes, held_bytes)
        for number in live.intersection(freed):
            live.remove(number)
            if storages[number].device == "pinned":
                spare_blocks[pinned_bytes(storages[number].nbytes)] += 1
            else:
                held_bytes -= storages[number].nbytes
    return peak_bytes
