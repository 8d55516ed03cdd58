"""Estimates the time of copies between a GPU and its host, and of work on the CPU.

The host is unknown, so it is taken to be an ordinary one. No measured run stands behind these figures.
"""

from dryfit._estimate.timing import hand_set
from dryfit._hardware.gpus import Gpu
from dryfit._ir.offload import CPU_WORK
from dryfit._ir.trace import Kernel
from dryfit._workload.workload import Workload


def offload_seconds(kernel: Kernel, gpu: Gpu, workload: Workload) -> float:
    """Return the time of a copy or of work on the CPU, while the machine's other ranks do the same."""
    ranks = min(workload.gpus, workload.gpus_per_node)
    gbs = memory_gbs(gpu, ranks)
    if kernel.name != CPU_WORK:
        gbs = copy_gbs(gpu, ranks, pinned=kernel.arguments["pinned"])
    elif kernel.arguments["code"] == "torch":  # torchrun gives each of several processes one thread
        gbs /= hand_set.TORCH_CPU_SLOWDOWN
        gbs = min(gbs, hand_set.CORE_GBS) if ranks > 1 else gbs
    seconds: float = kernel.arguments["bytes"] / (gbs * 1e9)
    return seconds


def memory_gbs(gpu: Gpu, ranks: int) -> float:
    """Return one rank's share of the host's memory bandwidth. Its cores reach no more than a desktop's would."""
    channels = hand_set.DESKTOP_CHANNELS if "GeForce" in gpu.name and ranks <= 2 else hand_set.SOCKET_CHANNELS
    return hand_set.CHANNEL_GBS * hand_set.HOST_MEMORY_EFFICIENCY * min(channels / ranks, hand_set.DESKTOP_CHANNELS)


def copy_gbs(gpu: Gpu, ranks: int, *, pinned: bool = True) -> float:
    """Return the rate of one rank's copies, each way. Two cards share 16 lanes, of a desktop's CPU or of a switch."""
    link_gbs = hand_set.PCIE_3_GBS * 2.0 ** (gpu.pcie_generation - 3) * hand_set.PCIE_EFFICIENCY / min(ranks, 2)
    gbs = min(link_gbs, memory_gbs(gpu, ranks))
    return gbs if pinned else min(gbs, hand_set.CORE_GBS)  # one thread passes pageable memory through a pinned buffer


def offload_assumption(gpu: Gpu, workload: Workload) -> str:
    ranks = min(workload.gpus, workload.gpus_per_node)
    return (
        f"Each GPU copies to and from its host at {copy_gbs(gpu, ranks):.0f} GB/s over PCIe {gpu.pcie_generation}, "
        f"and its process has {memory_gbs(gpu, ranks):.0f} GB/s of host memory bandwidth"
    )
