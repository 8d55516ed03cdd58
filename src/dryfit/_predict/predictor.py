"""Calls `predict` for the many workloads of a search: on folded traces, with results cached on disk."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from dryfit._base.errors import ModelError
from dryfit._estimate.memory import Footprint
from dryfit._estimate.replay import ops_in_replay
from dryfit._estimate.scratch import cublas_workspace_bytes
from dryfit._hardware.gpus import Gpu
from dryfit._ir.equivalence import first_difference
from dryfit._ir.flops import USER_RULES
from dryfit._ir.folding import NotFoldable, folds_of, repeats_of, unfolded, whole_op_count
from dryfit._ir.quantization_facts import with_lacking_formats
from dryfit._ir.trace import Trace
from dryfit._predict.effort import Effort
from dryfit._predict.host_memory import host_bytes
from dryfit._predict.pass_summary import PassSummary, summary_of_pass
from dryfit._predict.predict import Prediction, predict
from dryfit._predict.session import ModelSession
from dryfit._predict.shared_work import SharedWork, pass_key, program_key
from dryfit._predict.uneven import is_uneven, mixed_speed
from dryfit._results.speed import Speed
from dryfit._transform.program import as_stored
from dryfit._workload.consumer import PIPELINE_OPTIONS
from dryfit._workload.mesh import mesh_of
from dryfit._workload.trainer_defaults import TRAINER_DEFAULTS
from dryfit._workload.workload import CAPTURE_FIELDS, Workload

SPARE_MEMORY = 0.05  # the share of a GPU that a search leaves unused
SEARCHED_COUNTS = ("gpus", "accumulate")  # always spelled out in flags, since a saved trace brings its own

# A fold that is exact for one value of these is so for the others, if its two middle blocks still match.
_VARIED_FIELDS = ("batch", "seq", "precision", "checkpointing", "chunked_loss", "loss_kernel", "fused_kernels")
_SPEED, _VERDICT, _BYTES = TypeAdapter(Speed), TypeAdapter(bool), TypeAdapter(int)
_FOOTPRINT = TypeAdapter(tuple[Footprint | None, int])  # with the count of ops that were replayed

Figures = TypeVar("Figures")


class Predictor:
    """The predictions of one model. `effort` adds up what they would cost with nothing cached."""

    def __init__(self, session: ModelSession, effort: Effort | None = None) -> None:
        self.session, self.effort = session, effort or Effort()
        self._shared = SharedWork()
        self._cache = None if USER_RULES else session.cache
        self._exact_folds: dict[Hashable, bool] = {}
        self._summaries: dict[Hashable, PassSummary | None] = {}
        self._latest: tuple[Workload, Prediction] | None = None

    def summary(self, workload: Workload) -> PassSummary:
        """Return what the bounds need to know of one rank's pass."""
        workload = self.session.longest_batch(workload)
        key = ("failure", workload.model_dump_json(include=set(CAPTURE_FIELDS)), workload.parallel, workload.gpu)
        if self._cache and (reason := self._cache.get(key)):  # finding it out again would import torch
            raise ModelError(reason)
        try:
            return self._traced(workload)[1]
        except ModelError as error:
            if self._cache:
                self._cache.put(key, str(error))
            raise

    def prediction(self, workload: Workload) -> Prediction:
        """Return a prediction in full. It is neither cached on disk nor counted as effort."""
        return self._prediction(self._traced(workload)[0])

    def speed(self, workload: Workload) -> Speed:
        if is_uneven(workload):
            return mixed_speed(workload, self.session.batches(workload), self.speed)
        trace, summary = self._traced(workload)
        self._spend_on_program(trace, summary)
        self.effort.spend("schedule", summary.whole_ops, once_for=trace.workload)
        return self._cached(_SPEED, "speed", trace, lambda: self._prediction(trace).speed())

    def footprint(self, workload: Workload, spare_share: float = 0.0) -> Footprint | None:
        """Return the fullest GPU's peaks, or None for a pipeline that no cuts would make fit."""
        trace, summary = self._traced(workload)
        self._spend_on_program(trace, summary)

        def replay() -> tuple[Footprint | None, int]:
            prediction = self._prediction(trace)
            if pipeline := prediction.pipeline:
                footprint = prediction.footprint(spare_share=spare_share) if pipeline.fitting_partition else None
                return footprint, pipeline.chain.ops_replayed
            return prediction.footprint(spare_share=spare_share), ops_in_replay(prediction.fullest_program)

        footprint, ops = self._cached(_FOOTPRINT, f"footprint with {spare_share} spare", trace, replay)
        if mesh_of(workload).pipeline > 1:
            self.effort.spend("stage", ops, once_for=trace.workload)
        else:
            workspace_bytes = cublas_workspace_bytes(self.session.gpu(workload))
            self.effort.spend("replay", ops, once_for=(program_key(trace), workspace_bytes))
        return footprint

    def host_bytes(self, workload: Workload) -> int:
        """Return the host memory that a machine needs. With offloading it reuses the program of `footprint`."""
        trace = self._traced(workload)[0]
        if not workload.offload:
            return host_bytes(trace, trace.workload)
        return self._cached(_BYTES, "host bytes", trace, lambda: self._prediction(trace).host_bytes)

    def _prediction(self, trace: Trace) -> Prediction:
        """A pipeline's speed and footprint both come from its cuts, so the latest prediction is kept."""
        if self._latest is None or self._latest[0] != trace.workload:
            self._latest = trace.workload, predict(trace, self.session.gpu(trace.workload), self._shared)
        return self._latest[1]

    def _spend_on_program(self, trace: Trace, summary: PassSummary) -> None:
        self.effort.spend("unfold", summary.whole_ops, once_for=pass_key(trace))
        if mesh_of(trace.workload).pipeline > 1:
            self.effort.spend("pipeline", summary.whole_ops, once_for=trace.workload)
        else:
            self.effort.spend("loop", summary.whole_ops, once_for=program_key(trace))

    def _traced(self, workload: Workload) -> tuple[Trace, PassSummary]:
        """Return the workload's trace, which is folded where that is exact, and the summary of its pass."""
        workload = self.session.longest_batch(workload)
        if self._folds_exactly(workload):
            trace = self.session.trace(workload, folded=True)
            if summary := self._summary(trace):
                return trace, summary
        trace = self.session.trace(workload)
        summary = self._summary(trace)
        assert summary is not None
        return trace, summary

    def _summary(self, trace: Trace) -> PassSummary | None:
        """Return None if the trace is folded and its blocks turn out to differ."""
        key = pass_key(trace)
        if key not in self._summaries:
            self.effort.spend("trace", len(trace.ops), once_for=id(trace.ops))
            self.effort.spend("rewrite", len(trace.ops), once_for=key)
            stored = self._shared.folded_pass(trace)
            try:
                if stored.ops is not trace.ops:
                    folds_of(trace)  # a pipeline also unfolds the trace as it was captured
                self._summaries[key] = summary_of_pass(stored)
            except NotFoldable:
                self._summaries[key] = None
        return self._summaries[key]

    def _folds_exactly(self, workload: Workload) -> bool:
        """Check once that unfolding gives the very trace of the whole model, op for op."""
        if self.session.saved is not None:
            return False
        key = tuple(getattr(workload, name) for name in (*CAPTURE_FIELDS, "quant") if name not in _VARIED_FIELDS)
        if key not in self._exact_folds:
            # The check is made as the model was asked for, so that every search finds it in the cache.
            as_asked = self.session.workload.model_dump(include={"gpu", *_VARIED_FIELDS})
            plain = workload.without({"gpus", "gpus_per_node", "network", "parallel", "accumulate", *PIPELINE_OPTIONS})
            self._exact_folds[key] = self._unfolds_to_the_whole(plain.replace(**as_asked))
        return self._exact_folds[key]

    def _unfolds_to_the_whole(self, workload: Workload) -> bool:
        folded = self.session.trace(workload, folded=True)
        if not repeats_of(folded):
            return False

        def compare() -> bool:
            with suppress(NotFoldable):
                # Settings may quantize some blocks and not others, which shows only on a GPU that keeps them packed.
                short, whole = (as_stored(with_lacking_formats(t, ())) for t in (folded, self.session.trace(workload)))
                return first_difference(unfolded(short), whole) is None
            return False

        self.effort.spend("trace", whole_op_count(folded), once_for=workload)
        return self._cached(_VERDICT, "fold", folded, compare)

    def _cached(self, form: TypeAdapter[Figures], name: str, trace: Trace, compute: Callable[[], Figures]) -> Figures:
        gpu: Gpu = self.session.gpu(trace.workload)
        if self._cache is None or gpu.calibration:
            return compute()
        key: Any = (name, trace.workload.model_dump_json(), gpu.model_dump_json())
        with suppress(ValidationError):
            return form.validate_json(self._cache.get(key) or "")
        figures = compute()
        self._cache.put(key, form.dump_json(figures).decode())
        return figures


def suited_precision(workload: Workload, gpu: Gpu, *, is_adapter: bool = False) -> str:
    """Return the GPU's fast 16-bit format. Trained weights stay in fp32, unless the trainer has its own way."""
    if workload.precision and "precision" in TRAINER_DEFAULTS[workload.trainer]:
        return workload.precision if gpu.bf16_tflops else workload.precision.replace("bf16", "fp16")
    if not gpu.fp16_tflops:
        return "fp32"
    half = "bf16" if gpu.bf16_tflops else "fp16"
    return f"amp-{half}" if workload.mode == "train" and not (workload.lora or is_adapter) else half
