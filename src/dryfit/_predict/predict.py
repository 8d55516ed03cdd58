"""The one estimator. Every figure for a step's memory or time, in every command, comes from `predict`."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from dryfit._estimate.host_memory import offloaded_bytes
from dryfit._estimate.memory import Footprint, fits_with_cudnn_scratch, footprint_of, largest_cudnn_scratch
from dryfit._estimate.speed import speed_of
from dryfit._estimate.timing.schedule import Span
from dryfit._hardware.gpus import Gpu
from dryfit._ir.program import Program
from dryfit._ir.trace import Trace
from dryfit._predict.host_memory import host_bytes
from dryfit._predict.shared_work import SharedWork
from dryfit._results.speed import Speed
from dryfit._transform.generation import with_vllm
from dryfit._workload.mesh import mesh_of

if TYPE_CHECKING:
    from dryfit._pipeline.pipeline import Pipeline


def predict(trace: Trace, gpu: Gpu, shared: SharedWork | None = None) -> "Prediction":
    """Predict a step of the trace's workload on a cluster of this GPU. The trace may be folded.

    Predictions that are given the same `shared` reuse each other's rewrites and replays. Their figures do not change.
    """
    return Prediction(trace, gpu, shared or SharedWork())


class Prediction:
    """A step's memory and time. Each is worked out when it is first asked for."""

    def __init__(self, trace: Trace, gpu: Gpu, shared: SharedWork) -> None:
        self._trace, self._gpu, self._shared = trace, gpu, shared

    @cached_property
    def pipeline(self) -> "Pipeline | None":
        """The model cut into stages, or None if the workload has no pipeline."""
        if mesh_of(self._trace.workload).pipeline == 1:
            return None
        from dryfit._pipeline.pipeline import Pipeline  # few workloads have one, and all would wait for it

        return Pipeline(self._shared.chain(self._trace, self._gpu))

    @cached_property
    def fullest_program(self) -> Program:
        """The program of the rank that needs the most memory."""
        if self.pipeline:
            return self.pipeline.fullest_program()
        return with_vllm(self._shared.program(self._trace), self._gpu)

    @cached_property
    def host_bytes(self) -> int:
        """The host memory that the fullest machine needs for training, with all its ranks."""
        workload = self._trace.workload
        if not workload.offload:
            return host_bytes(self._trace, workload)
        programs = self.pipeline.programs() if self.pipeline else [self.fullest_program]
        by_rank = [nbytes for nbytes in map(offloaded_bytes, programs) for _ in range(workload.gpus // len(programs))]
        size = workload.gpus_per_node
        fullest = max(sum(by_rank[first : first + size]) for first in range(0, workload.gpus, size))
        return host_bytes(self._trace, workload, fullest)

    def footprint(self, steps: int | None = None, *, expandable: bool = False, spare_share: float = 0.0) -> Footprint:
        """Return the fullest GPU's peaks.

        With `spare_share`, the step fits only if every GPU leaves that share unused, and has room for cuDNN's scratch.
        """
        found = self._footprint(steps, expandable, spare_share * self._gpu.usable_bytes)
        headroom_bytes = found.capacity_bytes - found.peak_reserved_bytes
        if found.fits and spare_share and headroom_bytes < largest_cudnn_scratch(self._trace, self._gpu):
            programs = self.pipeline.programs() if self.pipeline else [self.fullest_program]
            return found._replace(fits=all(fits_with_cudnn_scratch(p, self._gpu, steps, expandable) for p in programs))
        return found

    def _footprint(self, steps: int | None, expandable: bool, spare_bytes: float) -> Footprint:
        if self.pipeline and steps is None and not expandable:
            stages = self.pipeline.footprints
            fits = all(
                stage.fits and stage.peak_reserved_bytes <= stage.capacity_bytes - spare_bytes for stage in stages
            )
            return stages[self.pipeline.fullest_stage]._replace(fits=fits)
        program = self.fullest_program
        return footprint_of(program, self._gpu, steps, expandable=expandable, spare_bytes=spare_bytes)

    def speed(self, on_span: Callable[[Span], None] | None = None) -> Speed:
        """Return the step's time. `on_span` is told of each kernel and collective of an undivided model."""
        if self.pipeline:
            return self.pipeline.speed()
        return speed_of(self._shared.program(self._trace, fusing=True), self._gpu, on_span=on_span)
