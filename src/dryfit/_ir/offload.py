"""The kernels of offloading: copies between the GPU and host memory, and work that the CPU does there."""

from functools import lru_cache
from typing import Literal

from dryfit._ir.trace import Kernel

Direction = Literal["to_host", "to_gpu"]
# "fused" is one vectorized loop on all of a rank's cores, as DeepSpeed's are. "torch" is torch's own ops.
CpuCode = Literal["fused", "torch"]
CPU_WORK = "dryfit.cpu_work"


@lru_cache(maxsize=2**14)
def transfer(direction: Direction, nbytes: int, *, pinned: bool = True) -> Kernel:
    """Return the kernel of a copy over PCIe. `pinned` is about the host's end of it."""
    return Kernel(f"dryfit.{direction}", arguments={"bytes": nbytes, "pinned": pinned})


@lru_cache(maxsize=2**14)
def cpu_work(traffic_bytes: int, code: CpuCode) -> Kernel:
    """Return the kernel of work on the CPU that reads and writes so many bytes, while the GPU waits."""
    return Kernel(CPU_WORK, arguments={"bytes": traffic_bytes, "code": code})


def pinned_bytes(nbytes: int) -> int:
    """Return the size of the block that torch's pinned allocator gives for a request."""
    return 1 << (nbytes - 1).bit_length()
