"""Estimates the time of copies between a GPU and its host, and of work on the CPU.

The host is unknown, so it is taken to be an ordinary one. No measured run stands behind these figures.
"""

from dryfit._hardware.gpus import Gpu
from dryfit._ir.offload import CPU_WORK
from dryfit._ir.trace import Kernel
from dryfit._workload.workload import Workload

PCIE_3_GBS = 15.75  # 16 lanes of 8 GT/s, with 128 bits in 130. Each generation doubles it
_PCIE_EFFICIENCY = 50 / 63  # torch's compiler assumes 50 GB/s for copies (cpu_gpu_bw), where PCIe 5 carries 63
_CHANNEL_GBS = 25.6  # of DDR4-3200: 8 bytes at 3,200 MT/s
_DESKTOP_CHANNELS, _SOCKET_CHANNELS = 2, 8
# These two are judgements: the share of the channels' rate that a streaming loop gets, and what one core can move.
_MEMORY_EFFICIENCY = 0.75
_CORE_GBS = 10.0
# DeepSpeed states that its CPU Adam is 5 to 7 times as fast as torch's, which moves about 3 times the bytes.
_TORCH_SLOWDOWN = 2


def offload_seconds(kernel: Kernel, gpu: Gpu, workload: Workload) -> float:
    """Return the time of a copy or of work on the CPU, while the machine's other ranks do the same."""
    ranks = min(workload.gpus, workload.gpus_per_node)
    gbs = memory_gbs(gpu, ranks)
    if kernel.name != CPU_WORK:
        gbs = copy_gbs(gpu, ranks, pinned=kernel.arguments["pinned"])
    elif kernel.arguments["code"] == "torch":  # torchrun gives each of several processes one thread
        gbs = min(gbs / _TORCH_SLOWDOWN, _CORE_GBS) if ranks > 1 else gbs / _TORCH_SLOWDOWN
    seconds: float = kernel.arguments["bytes"] / (gbs * 1e9)
    return seconds


def memory_gbs(gpu: Gpu, ranks: int) -> float:
    """Return one rank's share of the host's memory bandwidth. Its cores reach no more than a desktop's would."""
    channels = _DESKTOP_CHANNELS if "GeForce" in gpu.name and ranks <= 2 else _SOCKET_CHANNELS
    return _CHANNEL_GBS * _MEMORY_EFFICIENCY * min(channels / ranks, _DESKTOP_CHANNELS)


def copy_gbs(gpu: Gpu, ranks: int, *, pinned: bool = True) -> float:
    """Return the rate of one rank's copies, each way. Two cards share 16 lanes, of a desktop's CPU or of a switch."""
    link_gbs = PCIE_3_GBS * 2.0 ** (gpu.pcie_generation - 3) * _PCIE_EFFICIENCY / min(ranks, 2)
    gbs = min(link_gbs, memory_gbs(gpu, ranks))
    return gbs if pinned else min(gbs, _CORE_GBS)  # one thread passes pageable memory through a pinned buffer


def offload_assumption(gpu: Gpu, workload: Workload) -> str:
    ranks = min(workload.gpus, workload.gpus_per_node)
    return (
        f"Each GPU copies to and from its host at {copy_gbs(gpu, ranks):.0f} GB/s over PCIe {gpu.pcie_generation}, "
        f"and its process has {memory_gbs(gpu, ranks):.0f} GB/s of host memory bandwidth"
    )
