"""The kernels by which the ranks of a mesh exchange tensors."""

from functools import lru_cache
from typing import Literal, get_args

from dryfit._ir.trace import Kernel, TensorSpec
from dryfit._workload.mesh import Group

CollectiveName = Literal[
    "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "send_receive"
]
COLLECTIVE_NAMES: tuple[CollectiveName, ...] = get_args(CollectiveName)


@lru_cache(maxsize=2**14)
def collective(name: CollectiveName, nbytes: int, group: Group) -> Kernel:
    """Return the kernel of a collective. Equal calls give the same object.

    `nbytes` is the size of the largest buffer on one rank: the gathered tensor, or the one that is to be scattered.
    In `send_receive` each rank passes that many bytes to its neighbour in a ring.
    """
    return Kernel(f"dryfit.{name}", arguments={"bytes": nbytes, "group": group})


def storable_collective(name: CollectiveName, nbytes: int, ranks: int, stride: int) -> Kernel:
    """Return a collective that a trace's file can hold. Its one output is empty, and is what other ops wait for."""
    arguments = {"bytes": nbytes, "group": Group(("replicate",), ranks, stride)}
    return Kernel(f"dryfit.{name}", outputs=(TensorSpec.flat(0),), arguments=arguments)


def group_of(kernel: Kernel) -> Group:
    """Return the ranks that take part in a collective."""
    axes, ranks, stride = kernel.arguments["group"]  # a list, if it was read from a file
    return Group(tuple(axes), ranks, stride)
