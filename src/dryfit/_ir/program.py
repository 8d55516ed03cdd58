"""One rank's whole loop: what memory is replayed from and time is predicted for."""

from dataclasses import dataclass
from typing import NamedTuple

from dryfit._ir.trace import Op, Trace
from dryfit._workload.mesh import Mesh


class Part(NamedTuple):
    ops: list[Op]
    repeats: int = 1


@dataclass(frozen=True)
class Program:
    """`trace` has the storages that the parts use.

    A storage keeps its number from one pass to the next. Allocating one that is still alive replaces it, as assigning
    to an attribute does.
    """

    trace: Trace
    mesh: Mesh
    first_step: list[Part]
    later_step: list[Part]
