"""The memory and the time of a step, whether the model is whole or cut into a pipeline."""

from collections.abc import Callable
from functools import cached_property

from dryfit._estimate.memory import Footprint, footprint_of
from dryfit._estimate.speed import speed_of
from dryfit._estimate.timing.schedule import Span
from dryfit._hardware.gpus import Gpu
from dryfit._ir.program import Program
from dryfit._ir.trace import Trace
from dryfit._pipeline.chain import Chain
from dryfit._pipeline.pipeline import Pipeline
from dryfit._results.speed import Speed
from dryfit._transform.program import program_of
from dryfit._workload.mesh import mesh_of


class Step:
    def __init__(self, trace: Trace, gpu: Gpu) -> None:
        self._trace, self._gpu = trace, gpu
        stages = mesh_of(trace.workload).pipeline
        self.pipeline = Pipeline(Chain([(trace, gpu)] * stages)) if stages > 1 else None

    @cached_property
    def fullest_program(self) -> Program:
        return self.pipeline.fullest_program() if self.pipeline else program_of(self._trace)

    def footprint(self, steps: int | None = None, *, expandable: bool = False) -> Footprint:
        if self.pipeline and steps is None and not expandable:
            return self.pipeline.footprints[self.pipeline.fullest_stage]
        return footprint_of(self.fullest_program, self._gpu, steps, expandable=expandable)

    def speed(self, on_span: Callable[[Span], None] | None = None) -> Speed:
        if self.pipeline:
            return self.pipeline.speed()
        program = program_of(self._trace, fusing=True) if self._trace.workload.compile else self.fullest_program
        return speed_of(program, self._gpu, on_span=on_span)
