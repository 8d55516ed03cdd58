"""Replays a program's allocations and frees through the allocator."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

from dryfit._estimate.allocator import Allocator, Block, ExpandableAllocator, OutOfMemory
from dryfit._estimate.convolution_scratch import cudnn_scratch_bytes
from dryfit._estimate.scratch import cublas_workspace_bytes, scratch_bytes, uses_cublas
from dryfit._hardware.gpus import Gpu
from dryfit._ir.program import Program
from dryfit._ir.trace import EMPTY_CACHE, LIFETIME, Kernel, Op, Role
from dryfit._workload.habits.allocator import AllocatorHabits


class ReplayPoint(NamedTuple):
    """A point in the replay: the part's ops, and the op's index among them."""

    step: int
    ops: list[Op]
    index: int  # type: ignore[assignment]


Observer = Callable[[int, ReplayPoint, bool], None]


class Replay:
    """One run of a program through the allocator.

    `live` maps each live storage to its block. `bytes_by_role` is kept up to date only when there is an observer.
    """

    def __init__(
        self,
        program: Program,
        gpu: Gpu,
        capacity_bytes: float,
        *,
        expandable: bool = False,
        with_cudnn_scratch: bool = False,
    ) -> None:
        self.program = program
        expandable = expandable or AllocatorHabits.of(program.trace.workload).expandable_segments
        self.allocator: Allocator = (ExpandableAllocator if expandable else Allocator)(capacity_bytes)
        self.live: dict[int, Block] = {}
        self.bytes_by_role: Counter[Role] = Counter()
        self.peak_allocated_bytes = 0
        self.peak_position = -1  # counted in ops from the start
        self._gpu = gpu
        self._scratch_sizes = cache(partial(_scratch_sizes, with_cudnn=with_cudnn_scratch))

    def fits(self, steps: int) -> bool:
        """Run the steps, and return whether they finish without running out of memory."""
        try:
            self.run(steps)
        except OutOfMemory:
            return False
        return True

    def run(self, steps: int, observe: Observer | None = None) -> None:
        """Replay the steps.

        `observe` is called twice for each op: at the op's peak with False, and after its frees with True.
        """
        self._allocate_workspaces()
        loading = Op(LIFETIME, "forward", allocates=self.program.trace.resident)
        self._count_roles(loading.allocates, +1)
        self._play([loading], 0, 0, None)
        position = 0
        for step, ops in self._parts(steps):
            self._play(ops, step, position, observe)
            position += len(ops)

    def _play(self, ops: list[Op], step: int, first_position: int, observe: Observer | None) -> None:
        """Play one part. A search spends much of its time in this loop, so it makes as few calls as it can."""
        allocator, live, storages = self.allocator, self.live, self.program.trace.storages
        allocate, free, scratch_sizes = allocator.allocate, allocator.free, self._scratch_sizes
        for position, op in enumerate(ops, first_position):
            if observe:
                self._count_roles(op.allocates, +1)
            for storage in op.allocates:
                nbytes, _, stream, device, _ = storages[storage]
                if nbytes and device == "gpu":
                    replaced, live[storage] = live.pop(storage, None), allocate(nbytes, stream)
                    if replaced is not None:
                        free(replaced)
            held = [allocate(size) for size in sizes] if (sizes := scratch_sizes(op.kernel)) else ()
            if sizes is None:
                allocator.empty_cache()
            if allocator.allocated_bytes > self.peak_allocated_bytes:
                self.peak_allocated_bytes, self.peak_position = allocator.allocated_bytes, position
            if observe:
                observe(position, ReplayPoint(step, ops, position - first_position), False)
                self._count_roles(op.frees, -1)
            for block in held:
                free(block)
            for storage in op.frees:
                if storage in live:
                    free(live.pop(storage))
            if observe:
                observe(position, ReplayPoint(step, ops, position - first_position), True)

    def _count_roles(self, storages: tuple[int, ...], sign: int) -> None:
        """Update `bytes_by_role` for storages that are about to be allocated (sign +1) or freed (sign -1)."""
        for number in dict.fromkeys(storages):
            if (number in self.live) == (sign < 0):
                storage = self.program.trace.storages[number]
                self.bytes_by_role[storage.role] += sign * storage.gpu_bytes

    def _allocate_workspaces(self) -> None:
        """Allocate a cuBLAS workspace for each thread that needs one. Autograd runs backward on its own thread."""
        if workspace_bytes := cublas_workspace_bytes(self._gpu):
            runs = {(op.kernel, op.phase == "backward") for op in self.program.trace.ops}
            for _ in {in_backward for kernel, in_backward in runs if uses_cublas(kernel)}:
                self.allocator.allocate(workspace_bytes)

    def _parts(self, steps: int) -> Iterator[tuple[int, list[Op]]]:
        """Yield each part with its step. One that repeats is played once: later rounds find the same blocks free."""
        if self.program.recorded_steps:
            yield from enumerate(self.program.recorded_steps, 1)
            return
        for step in range(1, steps + 1):
            for part in self.program.first_step if step == 1 else self.program.later_step:
                yield step, part.ops


def _scratch_sizes(kernel: Kernel, *, with_cudnn: bool) -> list[int] | None:
    """Return what a kernel allocates while it runs, or None if it empties the allocator's cache."""
    if kernel.name == EMPTY_CACHE.name:
        return None
    return [size for size in (*scratch_bytes(kernel), with_cudnn and cudnn_scratch_bytes(kernel)) if size]


def default_steps(program: Program) -> int:
    """Return how many steps reach the steady state. The optimizer's state appears at the end of the first."""
    return 2 if program.trace.workload.mode == "train" else 1


def ops_in_replay(program: Program) -> int:
    """Return roughly how many ops a replay plays, as a measure of the time that it takes."""
    return default_steps(program) * sum(len(part.ops) for part in program.later_step)
