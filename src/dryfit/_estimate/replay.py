"""Plays a program's allocations and frees through the allocator."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dryfit._estimate.allocator import Allocator, Block, ExpandableAllocator, OutOfMemory
from dryfit._estimate.scratch import cublas_workspace_bytes, scratch_bytes, uses_cublas
from dryfit._hardware.gpus import Gpu
from dryfit._ir.program import Part, Program
from dryfit._ir.trace import Kernel, Op, Role


class Moment(NamedTuple):
    """A point in the replay: the part's ops, and the op's index among them."""

    step: int
    ops: list[Op]
    index: int  # type: ignore[assignment]


class Replay:
    def __init__(self, program: Program, gpu: Gpu, capacity_bytes: float, *, expandable: bool = False) -> None:
        self.program = program
        self.allocator: Allocator = (ExpandableAllocator if expandable else Allocator)(capacity_bytes)
        self.live: dict[int, Block] = {}
        self.bytes_by_role: Counter[Role] = Counter()
        self.peak_allocated_bytes = 0
        self.peak_position = -1  # counted in ops from the start
        self._gpu = gpu
        self._scratch: dict[Kernel, list[int]] = {}

    def fits(self, steps: int) -> bool:
        try:
            self.run(steps)
        except OutOfMemory:
            return False
        return True

    def run(self, steps: int, observe: Callable[[int, Moment, bool], None] | None = None) -> None:
        """`observe` is called twice for each op: at its fullest, and after it, when the last argument is True."""
        allocator = self.allocator
        self._allocate_residents()
        position = 0
        for step, part in self._parts(steps):
            for index, op in enumerate(part.ops):
                for storage in op.allocates:
                    self._allocate(storage)
                scratch = self._scratch.get(op.kernel)
                if scratch is None:
                    scratch = self._scratch[op.kernel] = [size for size in scratch_bytes(op.kernel) if size]
                held = [allocator.allocate(size) for size in scratch] if scratch else ()
                if allocator.allocated_bytes > self.peak_allocated_bytes:
                    self.peak_allocated_bytes, self.peak_position = allocator.allocated_bytes, position
                if observe:
                    observe(position, Moment(step, part.ops, index), False)
                for block in held:
                    allocator.free(block)
                for storage in op.frees:
                    self._free(storage)
                if observe:
                    observe(position, Moment(step, part.ops, index), True)
                position += 1

    def _allocate_residents(self) -> None:
        """cuBLAS has a workspace for each thread that calls it, and autograd runs backward on a thread of its own."""
        trace = self.program.trace
        if workspace_bytes := cublas_workspace_bytes(self._gpu):
            runs = {(op.kernel, op.phase == "backward") for op in trace.ops}
            for _ in {in_backward for kernel, in_backward in runs if uses_cublas(kernel)}:
                self.allocator.allocate(workspace_bytes)
        for storage in trace.resident:
            self._allocate(storage)

    def _parts(self, steps: int) -> Iterator[tuple[int, Part]]:
        """A part that repeats is played once: its later rounds find the same blocks free."""
        for step in range(1, steps + 1):
            for part in self.program.first_step if step == 1 else self.program.later_step:
                yield step, part

    def _allocate(self, storage: int) -> None:
        nbytes, role, stream, device = self.program.trace.storages[storage]
        if nbytes and device == "gpu":
            block = self.allocator.allocate(nbytes, stream)
            self._free(storage)
            self.live[storage] = block
            self.bytes_by_role[role] += nbytes

    def _free(self, storage: int) -> None:
        block = self.live.pop(storage, None)
        if block is not None:
            self.allocator.free(block)
            nbytes, role, _, _ = self.program.trace.storages[storage]
            self.bytes_by_role[role] -= nbytes


def default_steps(program: Program) -> int:
    """The optimizer's state appears at the end of the first step, so training is steady from the second."""
    return 2 if program.trace.workload.mode == "train" else 1
