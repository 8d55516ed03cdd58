"""The ops from which every kind of offloading is built.

A storage on the host is made with `Edit.new_storage(..., device="host")`, or "pinned" if torch's pinned allocator
holds it. It is allocated and freed like any other, and counts towards `host_bytes`.
"""

from dryfit._ir.offload import CpuCode, Direction, cpu_work, transfer
from dryfit._ir.trace import Op, Stream


def copied(
    place: Op,
    direction: Direction,
    nbytes: int,
    *,
    pinned: bool = True,
    overlaps: bool = True,
    reads: tuple[int, ...] = (),
    writes: tuple[int, ...] = (),
    allocates: tuple[int, ...] = (),
    frees: tuple[int, ...] = (),
) -> Op:
    """Return a copy between the GPU and the host, in the phase and the module call of `place`.

    One that overlaps waits for the collectives that write what it reads, and is waited for by the ops that read what it
    writes. Any other holds up the computation, as a copy of pageable memory always does.
    """
    kernel = transfer(direction, nbytes, pinned=pinned)
    stream: Stream = "transfer" if overlaps and pinned else "compute"
    return place.beside(kernel, reads=reads, writes=writes, allocates=allocates, frees=frees, stream=stream)


def on_cpu(place: Op, traffic_bytes: int, code: CpuCode, temporaries: tuple[int, ...] = ()) -> Op:
    """Return work on the CPU, such as an optimizer's update. It begins once all copies to the host have arrived."""
    return place.beside(cpu_work(traffic_bytes, code), allocates=temporaries, frees=temporaries)
