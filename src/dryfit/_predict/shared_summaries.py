"""The summaries behind the bounds that do not depend on the GPU, made once for all the GPUs of a search."""

from collections.abc import Hashable
from functools import cached_property

from dryfit._base.errors import DryfitError
from dryfit._ir.quantization_facts import checkpoint_method
from dryfit._ir.trace import Kernel, Trace
from dryfit._lengths.batches import Shape
from dryfit._predict.loop_summary import LoopSummary, outline_of, summary_of_loop
from dryfit._predict.pass_summary import PassSummary
from dryfit._predict.predictor import Predictor
from dryfit._predict.strategy import Pass, Strategy
from dryfit._predict.uneven import is_uneven
from dryfit._workload.habits.fsdp import exchanges_once_a_step
from dryfit._workload.workload import Workload


class SharedSummaries:
    """The summaries of one job's passes and loops."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        self._passes: dict[Hashable, PassSummary | str] = {}
        self._outlines: dict[PassSummary, Trace] = {}
        self._loops: dict[tuple[PassSummary, Strategy], LoopSummary] = {}
        self._kernels: dict[Hashable, Kernel] = {}

    def any_gpus_pass(self, one: Pass, base: Workload, shape: Shape | None) -> PassSummary | str:
        """Return a pass's summary as it was traced for this GPU or another, or else why it cannot run."""
        key = (one, shape, base.precision, self._is_quantized and self.predictor.session.gpu(base).lacking_formats)
        if key not in self._passes:
            try:
                self._passes[key] = self.predictor.summary(self.workload_of(one, base, shape))
            except DryfitError as error:
                self._passes[key] = str(error)
        return self._passes[key]

    def workload_of(self, one: Pass, base: Workload, shape: Shape | None) -> Workload:
        """Return the simplest workload that runs a pass. Uneven samples take a shape, or their longest batch's."""
        workload = one.simplest_workload(base)
        return self.predictor.session.batches(base).even(workload, shape) if is_uneven(base) else workload

    @cached_property
    def _is_quantized(self) -> bool:
        """Whether the checkpoint is, in which case its weights take more room on some GPUs than on others."""
        return checkpoint_method(self.predictor.session.reference_trace(folded=True)) is not None

    def loop(self, summary: PassSummary, base: Workload, looping: Strategy) -> LoopSummary:
        """Return the summary of the loop that a strategy runs around a pass, were the model not cut into stages."""
        stages = 2 if exchanges_once_a_step(base, looping.mesh) else 1  # which only FSDP reads
        undivided = looping._replace(mesh=looping.mesh._replace(pipeline=stages))
        key = (summary, undivided)
        if key not in self._loops:
            if summary not in self._outlines:
                self._outlines[summary] = outline_of(summary.trace)
            outline = self._outlines[summary]
            self.predictor.effort.spend("outline", len(outline.ops), once_for=key)
            workload = undivided._replace(microbatches=1).applied_to(base)
            loop = summary_of_loop(outline, workload, accumulates=looping.microbatches > 1)
            kernels = [entry._replace(kernel=self._interned(entry.kernel)) for entry in loop.kernels]
            self._loops[key] = loop._replace(kernels=kernels)
        return self._loops[key]

    def _interned(self, kernel: Kernel) -> Kernel:
        """Equal kernels become one object, so that each GPU times it once."""
        return self._kernels.setdefault(kernel.signature, kernel)
