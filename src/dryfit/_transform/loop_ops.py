"""Small ops that the training loops share."""

from collections.abc import Iterable
from functools import lru_cache

from dryfit._ir.trace import LIFETIME, Kernel, Op, TensorSpec


def followed_by(ops: Iterable[Op], added: dict[int, list[Op]]) -> list[Op]:
    """Return the ops, with those of `added` after the op at each of its indices."""
    result: list[Op] = []
    for index, op in enumerate(ops):
        result.append(op)
        if index in added:
            result += added[index]
    return result


@lru_cache(maxsize=2**14)
def adding_kernel(nbytes: int) -> Kernel:
    """Return the kernel that adds one tensor to another of this size."""
    flat = TensorSpec.flat(nbytes)
    return Kernel("aten.add_", (flat, flat), ("self", "other"), (flat,), {}, "pointwise")


def freeing(place: Op, *storages: int) -> Op:
    return place.beside(LIFETIME, frees=storages)
