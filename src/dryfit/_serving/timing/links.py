"""The time of what the ranks of a replica exchange in a step."""

from functools import lru_cache

import numpy as np

from dryfit._estimate.timing.collectives import Nodes, collective_seconds, link_kind_of
from dryfit._estimate.timing.kernel_time import fitted_constants
from dryfit._hardware.gpus import Gpu
from dryfit._ir.collectives import CollectiveName, collective
from dryfit._serving.replica import Replica
from dryfit._serving.timing.card import Card
from dryfit._serving.timing.curves import SIZES, TOKENS, Seconds
from dryfit._workload.mesh import Group

GPUS_PER_NODE = 8
_SMALL_BYTES = 8 * 2**20  # the largest message that the engines' own all-reduce takes
_SMALL_LINK_SHARE = 0.55  # of the link's rate, which that kernel reaches


@lru_cache(maxsize=1024)
def _nccl_seconds(name: CollectiveName, token_bytes: int, group: Group, gpu: Gpu) -> tuple[Seconds, str]:
    kernels = [collective(name, size * token_bytes, group) for size in SIZES]
    constants, nodes = fitted_constants()["collectives"], Nodes(GPUS_PER_NODE)
    seconds = np.array([collective_seconds(kernel, gpu, nodes, constants) for kernel in kernels])
    return seconds, link_kind_of(kernels[0], gpu, GPUS_PER_NODE)


def _mesh_share(gpu: Gpu, ranks: int) -> float:
    """Return the share of a card's links that a group can use. AMD wires each pair of cards, with no switch."""
    return min((ranks - 1) / (GPUS_PER_NODE - 1), 1) if gpu.vendor == "amd" and gpu.link_gbs else 1


def _link_factor(link: str, ranks: int, card: Card) -> float:
    """The kernel model sends PCIe traffic among many cards through the host. Only GeForce cards always must."""
    gpu = card.device.gpu
    if link == "nvlink":
        return card.constants["nvlink_factor"] / _mesh_share(gpu, ranks)
    return card.constants["pcie_factor"] if link == "pcie" and ranks > 2 and "GeForce" not in gpu.name else 1.0


def exchange_seconds(name: CollectiveName, token_bytes: int, group: Group, card: Card) -> Seconds:
    """Return the time of one of NCCL's collectives, of so many bytes for each token."""
    if group.ranks == 1:
        return np.zeros_like(TOKENS)
    seconds, link = _nccl_seconds(name, token_bytes, group, card.device.gpu)
    latency = float(seconds[0])
    return latency + (seconds - latency) * _link_factor(link, group.ranks, card)


def all_reduce_seconds(token_bytes: int, replica: Replica, card: Card) -> Seconds:
    """Return the time of one all-reduce. For a small one, ranks read each other's memory, and no ring is formed."""
    gpu, ranks, constants = replica.gpu, replica.tensor, card.constants
    seconds = exchange_seconds("all_reduce", token_bytes, Group(("tensor",), ranks, 1), card)
    if not gpu.link_gbs or not 1 < ranks <= GPUS_PER_NODE:
        return seconds
    nbytes = TOKENS * token_bytes
    latency = constants["small_all_reduce_seconds"] + ranks * constants["small_all_reduce_rank_seconds"]
    bytes_per_second = gpu.link_gbs * 1e9 * _SMALL_LINK_SHARE * _mesh_share(gpu, ranks)
    direct = latency * card.latency_factor + 2 * nbytes * (ranks - 1) / ranks / bytes_per_second
    return np.where(nbytes <= _SMALL_BYTES, np.minimum(direct, seconds * card.latency_factor), seconds)
