"""Finds where a forward pass can be cut: before any module that is called once, outside a checkpoint."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import groupby, pairwise

from dryfit._base.errors import WorkloadError, suggest
from dryfit._ir.module_tree import repeated_blocks
from dryfit._ir.trace import ENTER, EXIT, Trace

FIRST_PASS = ("forward", "prefill")


class Cuts:
    """The places where a trace can be cut. Each is identified by the module that it stands before."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._calls: Counter[int] = Counter()
        self._work_before: dict[int, int] = {}  # for each module, in the order that they are first called
        self._total_work = work = 0
        for op in trace.ops:
            if op.phase not in FIRST_PASS:
                break
            if op.kernel is ENTER:
                module = trace.module_of(op)
                self._calls[module] += 1
                self._work_before.setdefault(module, work)
            elif op.kernel is EXIT:
                self._total_work = work  # the loss, after the last module, is no stage by itself
            elif op.kernel.trait not in ("marker", "view"):
                work += 1
        self._blocks = set(repeated_blocks(trace.modules))
        self._depths = [0] * len(trace.modules)
        self._block_around: dict[int, int] = {}
        for index, parent in enumerate((entry.parent for entry in trace.modules[1:]), start=1):
            self._depths[index] = self._depths[parent] + 1
            if parent in self._blocks or parent in self._block_around:
                self._block_around[index] = self._block_around.get(parent, parent)
        self._recomputed = self._inside_checkpoints()

    def candidates(self, *, whole_blocks: bool) -> list[int]:
        """Return every allowed cut, in running order.

        Modules with no work between their starts make one cut, named by the outermost.
        """
        allowed = (
            module
            for module, work in self._work_before.items()
            if 0 < work < self._total_work and not self._why_not_cut(module, whole_blocks)
        )
        return [
            min(reversed(list(together)), key=lambda module: (module not in self._blocks, self._depths[module]))
            for _, together in groupby(allowed, self._work_before.__getitem__)
        ]

    def even(self, chunks: int, *, counts_ends: bool) -> list[int] | None:
        """Return the cuts that deal the blocks out evenly, the first chunks taking any more, or None if there are none.

        With `counts_ends`, what comes before the blocks counts as one, and so does what comes after them.
        """
        candidates = self.candidates(whole_blocks=True)
        places = [place for place, module in enumerate(candidates) if module in self._blocks]
        starts = [candidates[place] for place in places]
        if counts_ends and places:
            starts = [0, *starts, *candidates[places[-1] + 1 :][:1]]
        elif starts and self._work_before[starts[0]] > min(self._work_before.get(b, math.inf) for b in self._blocks):
            starts.insert(0, 0)  # the model begins with a block
        each, extra = divmod(len(starts), chunks)
        return [starts[chunk * each + min(chunk, extra)] for chunk in range(1, chunks)] if each else None

    def named(self, names: Sequence[str], *, whole_blocks: bool) -> list[int]:
        """Return the cuts before the named modules, in running order. Raise WorkloadError if one is not allowed."""
        modules = sorted((self._find(name, whole_blocks) for name in names), key=self._work_before.__getitem__)
        ends = [(0, "the model's start"), *((self._work_before[m], self.name(m)) for m in modules)]
        for (work, earlier), (later_work, later) in pairwise([*ends, (self._total_work, "the model's end")]):
            if work >= later_work:
                raise WorkloadError(f"--at leaves a stage empty: nothing runs between {earlier} and {later}. Move it.")
        return modules

    def is_inside_block(self, module: int) -> bool:
        return module in self._block_around

    def name(self, module: int) -> str:
        return self._trace.modules[module].name

    def _find(self, name: str, whole_blocks: bool) -> int:
        numbers = {module.name: index for index, module in enumerate(self._trace.modules) if index}
        if name not in numbers:
            raise WorkloadError(
                f"--at: the model has no module {name!r}.{suggest(name, numbers)} `dryfit profile` lists them."
            )
        # A list of layers is never called itself, and starts where its first layer does.
        module = next((m for m in self._work_before if numbers[name] in self._trace.lineage(m)), None)
        obstacle = "it never runs" if module is None else self._why_not_cut(module, whole_blocks)
        if module is None or obstacle:
            raise WorkloadError(f"--at cannot cut before {name}: {obstacle}. Name another module.")
        return module

    def _why_not_cut(self, module: int, whole_blocks: bool) -> str | None:
        """Return the reason that no cut can stand before a module, or None if one can."""
        if self._calls[module] > 1:
            return f"it is called {self._calls[module]} times"
        workload = self._trace.workload
        is_selective = workload.recompute == "selective"
        if module in self._recomputed or ((workload.checkpointing or is_selective) and module in self._block_around):
            return "it is inside a checkpoint"
        if whole_blocks and module in self._block_around:
            return f"it is inside {self.name(self._block_around[module])}, and blocks stay whole here"
        return None if module else "it is the whole model"

    def _inside_checkpoints(self) -> set[int]:
        """Return the modules that are recomputed in backward, except those that a recomputation begins with."""
        inside, has_begun = set(), False
        for op in self._trace.ops:
            if op.phase != "recompute":
                has_begun = False
            elif op.kernel is ENTER and has_begun:
                inside.add(self._trace.module_of(op))
            elif op.kernel is ENTER or op.kernel.trait not in ("marker", "view"):
                has_begun = True
        return inside
