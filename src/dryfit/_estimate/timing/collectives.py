"""Estimates the time of NCCL's collectives from the slowest link that their group crosses."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from dryfit._estimate.timing import hand_set
from dryfit._hardware.gpus import Gpu
from dryfit._ir.collectives import COLLECTIVE_NAMES, group_of
from dryfit._ir.trace import Kernel
from dryfit._workload.workload import Workload

LinkKind = Literal["nvlink", "pcie", "network"]


class Nodes(NamedTuple):
    """The machines of a cluster: the GPUs in each, and the speed from each to the others if that is known."""

    gpus: int
    network_gbits: float | None = None

    @classmethod
    def of(cls, workload: Workload) -> "Nodes":
        return cls(workload.gpus_per_node, workload.network)

    def network_gbs(self, gpu: Gpu) -> float:
        """Return the stated speed, or else the usual: InfiniBand for each NVLink GPU, or one 100 Gb/s port a node."""
        if self.network_gbits:
            return self.network_gbits / 8
        if gpu.link_gbs is None or (gpu.capability or 90) < 80:
            return hand_set.ETHERNET_GBS
        return self.gpus * (hand_set.A100_PORT_GBS if gpu.capability == 80 else hand_set.LATER_PORT_GBS)


def link_kind_of(kernel: Kernel, gpu: Gpu, gpus_per_node: int) -> LinkKind:
    """Return the slowest kind of link that a collective crosses."""
    group = group_of(kernel)
    if group.ranks * group.stride > gpus_per_node:
        return "network"
    return "nvlink" if gpu.link_gbs else "pcie"


def collective_seconds(kernel: Kernel, gpu: Gpu, nodes: Nodes, constants: Mapping[str, float]) -> float:
    """Return the time of one collective that has its links to itself."""
    name = kernel.name.removeprefix("dryfit.")
    if name not in COLLECTIVE_NAMES:
        raise ValueError(f"{kernel.name} is not a collective. These are: {', '.join(COLLECTIVE_NAMES)}.")
    (_, ranks, stride), nbytes = group_of(kernel), kernel.arguments["bytes"]
    rounds = 2 if name == "all_reduce" else 1
    sent_bytes = nbytes if name in ("broadcast", "reduce", "send_receive") else rounds * nbytes * (ranks - 1) / ranks
    ranks_in_node = min(ranks, max(nodes.gpus // stride, 1))
    latency = constants["latency_seconds"] + rounds * ranks_in_node * constants["hop_seconds"]
    node_gbs = _gbs_within_node(gpu, ranks_in_node, stride, constants)
    seconds: float = sent_bytes / (node_gbs * 1e9)

    if link_kind_of(kernel, gpu, nodes.gpus) == "network":
        ports_gbs = nodes.network_gbs(gpu) * ranks_in_node / nodes.gpus * hand_set.NETWORK_EFFICIENCY
        if name == "all_to_all":  # every rank sends its own data to the other nodes, where a ring sends it once
            within_node_bytes = nbytes * (ranks_in_node - 1) / ranks
            leaving_node_bytes = ranks_in_node * nbytes * (ranks - ranks_in_node) / ranks
        elif name == "send_receive":  # one rank of each node sends out of it, through its own port
            within_node_bytes, leaving_node_bytes = nbytes, ranks_in_node * nbytes if gpu.link_gbs else nbytes
        else:
            within_node_bytes, leaving_node_bytes = sent_bytes if ranks_in_node > 1 else 0, sent_bytes
        seconds = max(within_node_bytes / (node_gbs * 1e9), leaving_node_bytes / (ports_gbs * 1e9))
        # An all-reduce may take a tree. The other collectives visit every node.
        visited = 2 if name == "send_receive" else math.ceil(ranks / ranks_in_node)
        latency += hand_set.NETWORK_LATENCY_SECONDS * (2 * math.log2(visited) if name == "all_reduce" else visited / 2)
    return latency + seconds + math.sqrt(seconds * constants["ramp_seconds"])  # small messages leave links idle


def _gbs_within_node(gpu: Gpu, ranks: int, stride: int, constants: Mapping[str, float]) -> float:
    """Return the effective bandwidth between GPUs of one node, in GB/s."""
    if gpu.link_gbs:
        return gpu.link_gbs * constants["nvlink_efficiency"] * math.pow(ranks / 8, constants["nvlink_growth"])
    # Two GPUs talk directly over PCIe. More than two, and GeForce cards, go through the host.
    is_direct = ranks * stride <= 2 and "GeForce" not in gpu.name
    efficiency = constants["pcie_pair_efficiency" if is_direct else "pcie_shared_efficiency"]
    return hand_set.PCIE_3_GBS * math.pow(2, gpu.pcie_generation - 3) * efficiency
