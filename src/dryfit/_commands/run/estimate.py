"""Sends a script's recorded ops through the estimator, for memory and for time."""

from dataclasses import replace
from functools import cached_property
from itertools import pairwise

from dryfit._commands.run.growth import FIT_HORIZON_STEPS, growth_by_line, out_of_memory_step
from dryfit._commands.run.launch import Recorded
from dryfit._estimate.memory import Footprint, footprint_of
from dryfit._estimate.speed import speed_of
from dryfit._hardware.gpus import Gpu
from dryfit._ir.program import Part, Program
from dryfit._ir.trace import Op
from dryfit._results.speed import Speed
from dryfit._transform.foreach import with_sweeps
from dryfit._transform.fusion import fuse
from dryfit._workload.mesh import mesh_of


class ScriptEstimate:
    """A dry run's programs. Start-up belongs to the first step, and whatever ran after the last belongs to that."""

    def __init__(self, recorded: Recorded, gpu: Gpu) -> None:
        self.trace = replace(recorded.trace, workload=recorded.trace.workload.replace(gpu=gpu.id))
        self.gpu, self.expandable = gpu, recorded.record.expandable_segments
        ends, op_count = recorded.record.step_ends, len(self.trace.ops)
        self.steps = len(ends)
        self.steady = range(*[0, *ends][-2:]) if ends else range(op_count)
        self.startup = range(ends[0]) if len(ends) > 1 else None
        self.growth_by_line = growth_by_line(self.trace, recorded.record)
        self._repeats, self._early_starts = recorded.record.repeats, recorded.record.early_starts
        self._bounds = [0, *ends[:-1], op_count]

    @cached_property
    def program(self) -> Program:
        steps = [self.trace.ops[start:end] for start, end in pairwise(self._bounds)]
        return Program(self.trace, mesh_of(self.trace.workload), [Part(steps[0])], [Part(steps[-1])], steps)

    def out_of_memory_step(self, headroom_bytes: int) -> int | None:
        return out_of_memory_step(self.steps, headroom_bytes, self.growth_by_line.total())

    def outlasts_growth(self, headroom_bytes: int) -> bool:
        return (self.out_of_memory_step(headroom_bytes) or FIT_HORIZON_STEPS + 1) > FIT_HORIZON_STEPS

    def footprint(self) -> Footprint:
        found = footprint_of(self.program, self.gpu, expandable=self.expandable)
        return found._replace(
            fits=found.fits and self.outlasts_growth(found.capacity_bytes - found.peak_reserved_bytes)
        )

    def speed(self, span: range) -> Speed:
        """Return the time of some of the ops, as one step."""
        times = {(start, end): times for start, end, times in self._repeats if span.start <= start < end <= span.stop}
        cuts = sorted({span.start, span.stop, *(cut for repeated in times for cut in repeated)})
        parts = [Part(self._as_run(range(*ends)), times.get(ends, 1)) for ends in pairwise(cuts)]
        trace = replace(self.trace, ops=[op for part in parts for op in part.ops])
        return speed_of(Program(trace, self.program.mesh, parts, parts), self.gpu)

    def _as_run(self, span: range) -> list[Op]:
        """Return the ops in the order in which the GPU starts them, fused as it runs them."""
        order = sorted(span, key=lambda index: self._early_starts.get(index, index + 0.5))
        ops = [self.trace.ops[index] for index in order]
        trace = replace(self.trace, ops=with_sweeps(ops))
        return (fuse(trace) if trace.workload.compile else trace).ops
