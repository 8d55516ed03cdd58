"""Seconds that NCCL's collectives take, as rings over the slowest link that the group crosses."""

import math
from collections.abc import Mapping
from typing import Literal

from dryfit._hardware.gpus import Gpu
from dryfit._ir.trace import Kernel

LinkKind = Literal["nvlink", "pcie", "network"]

_PCIE_3_GBS = 15.75
_NETWORK_LATENCY_SECONDS = 20e-6
_NETWORK_EFFICIENCY = 0.8


def network_gbs_per_node(gpu: Gpu, gpus_per_node: int) -> float:
    """Usual for rented clusters: InfiniBand for each NVLink GPU, and one 100 Gb/s port for a node of other cards."""
    if gpu.link_gbs is None or (gpu.capability or 90) < 80:
        return 12.5
    return gpus_per_node * (25 if gpu.capability == 80 else 50)


def link_kind_of(kernel: Kernel, gpu: Gpu, gpus_per_node: int) -> LinkKind:
    if kernel.arguments["ranks"] * kernel.arguments["stride"] > gpus_per_node:
        return "network"
    return "nvlink" if gpu.link_gbs else "pcie"


def collective_seconds(kernel: Kernel, gpu: Gpu, gpus_per_node: int, constants: Mapping[str, float]) -> float:
    ranks, stride, nbytes = (kernel.arguments[name] for name in ("ranks", "stride", "bytes"))
    rounds = 2 if kernel.name == "dryfit.all_reduce" else 1
    is_one_to_all = kernel.name in ("dryfit.broadcast", "dryfit.reduce")
    traffic = nbytes if is_one_to_all else rounds * nbytes * (ranks - 1) / ranks
    in_node = min(ranks, max(gpus_per_node // stride, 1))
    latency = constants["latency_seconds"] + rounds * in_node * constants["hop_seconds"]

    if gpu.link_gbs:
        gbs = gpu.link_gbs * constants["nvlink_efficiency"] * (in_node / 8) ** constants["nvlink_growth"]
    else:  # two cards talk directly; more, and GeForce cards, go through the host
        is_direct = in_node * stride <= 2 and "GeForce" not in gpu.name
        efficiency = constants["pcie_pair_efficiency" if is_direct else "pcie_shared_efficiency"]
        gbs = _PCIE_3_GBS * 2 ** (gpu.pcie_generation - 3) * efficiency
    if link_kind_of(kernel, gpu, gpus_per_node) == "network":
        ports = network_gbs_per_node(gpu, gpus_per_node) * in_node / gpus_per_node
        gbs = min(gbs if in_node > 1 else math.inf, ports * _NETWORK_EFFICIENCY)
        nodes = math.ceil(ranks / in_node)  # an all-reduce may take a tree; the others go round the ring
        latency += _NETWORK_LATENCY_SECONDS * (2 * math.log2(nodes) if rounds == 2 else nodes / 2)
    seconds: float = traffic / (gbs * 1e9)
    return latency + seconds + math.sqrt(seconds * constants["ramp_seconds"])  # small messages leave links idle
