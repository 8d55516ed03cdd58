"""One rank's whole loop: what memory is replayed from and time is predicted for."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dryfit._ir.trace import Op, Trace
from dryfit._workload.mesh import Mesh


class Part(NamedTuple):
    ops: list[Op]
    repeats: int = 1


@dataclass(frozen=True)
class Program:
    """The ops of the first step and of every later one. `trace` has the storages that they use.

    A storage keeps its number from one pass to the next. Allocating one that is still alive replaces it, as assigning
    to an attribute does.
    """

    trace: Trace
    mesh: Mesh
    first_step: list[Part]
    later_step: list[Part]
    recorded_steps: Sequence[list[Op]] = ()  # of a script, whose steps all differ. They are replayed instead
    # The allocated and reserved peaks of the replays so far. A copy for another GPU shares them.
    peak_bytes: dict[Hashable, tuple[int, int]] = field(default_factory=dict, compare=False)
