"""Traces one model under any number of workloads, building it only once."""

import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from dryfit._base.errors import DryfitError, ModelError, WorkloadError, summarize
from dryfit._capture import steps
from dryfit._capture.adapt import adapt
from dryfit._capture.askers import Pretence, forget_users_modules
from dryfit._capture.bitsandbytes_layers import answer_in_input_dtype
from dryfit._capture.checkpointing import checkpoint_period
from dryfit._capture.cuda_api import pretending
from dryfit._capture.diffusion.support import trained_part
from dryfit._capture.failures import ForwardError, preparation_failure, run_failure
from dryfit._capture.fsdp import cast_as_gathered, kinds_in_fp32
from dryfit._capture.fused.layers import FusedLayers
from dryfit._capture.idle_parts import with_idle_parts_named
from dryfit._capture.isolation import isolated
from dryfit._capture.live_bitsandbytes import unpack_layers
from dryfit._capture.log import TooManyOps
from dryfit._capture.objectives import objective_example, run_objective
from dryfit._capture.operators import dtype_name
from dryfit._capture.readings import other_readings
from dryfit._capture.repeated_blocks import find_repeats, shortened
from dryfit._capture.session import RecordingSession
from dryfit._capture.source import Example, Source
from dryfit._capture.sources.load import load_source
from dryfit._capture.stand_in import Cast, MetaTwins, standing_in, weight_dtypes
from dryfit._capture.trainer_dtypes import cast_as_trainer_does
from dryfit._capture.unused_options import unused_input_options, unused_model_options
from dryfit._hardware.gpus import Gpu
from dryfit._ir.folding import REPEATS_FACT, Repeat
from dryfit._ir.quantization_facts import WIDE_OUTPUTS_FACT
from dryfit._ir.sharding_units import GATHERED_DTYPE_FACT, WIDE_SHARDS_FACT
from dryfit._ir.trace import Trace
from dryfit._models.model_spec import ModelSpec
from dryfit._workload.habits.passes import PassHabits
from dryfit._workload.lora_targets import may_single_out_blocks
from dryfit._workload.mesh import gathers_in_16_bits
from dryfit._workload.precision import uniform_precision
from dryfit._workload.workload import Workload

MAX_TOKENS = 2**29
_FLOAT64_WARNING = "The model is in float64. Its sizes are right, but it is timed at fp32's matrix rate"


class Tracer:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._source: Source | None = None
        self._repeats: dict[int, list[Repeat]] = {}  # by the period of checkpointing
        self._building: Pretence | None = None  # what the model's code heard while it was built

    def __call__(self, workload: Workload, gpu: Gpu, *, folded: bool = False) -> Trace:
        """Trace the workload. With `folded`, leave out most of any identical blocks, and list them in the facts."""
        try:
            with isolated(), torch.inference_mode(False):
                source = self._load(workload, gpu)
                trace = self._folded(source, workload, gpu) if folded else None
                return with_idle_parts_named(trace or self._whole(source, workload, gpu))
        except TooManyOps as error:
            # Not a ModelError, after which callers try another batch or run the model for real.
            causes = "".join(f"{note} " for note in getattr(error, "__notes__", ()))
            raise DryfitError(
                f"{self._spec.name} runs {error}, which is the limit of a trace. {causes}"
                "Use a shorter --seq or --input, or check that its loops end; --debug shows where it was stopped."
            ) from error

    def _folded(self, source: Source, workload: Workload, gpu: Gpu) -> Trace | None:
        if (period := checkpoint_period(workload)) not in self._repeats:
            self._repeats[period] = find_repeats(source.model, period)
        if (repeats := self._repeats[period]) and not may_single_out_blocks(workload.lora_targets):
            with shortened(source.model, repeats), suppress(Exception):  # the model may count on its depth
                trace = _trace(source, workload, gpu, self._pretence(gpu))
                return replace(trace, facts={**trace.facts, REPEATS_FACT: [list(repeat) for repeat in repeats]})
        return None

    def _whole(self, source: Source, workload: Workload, gpu: Gpu) -> Trace:
        pretence = self._pretence(gpu)
        try:
            return _trace(source, workload, gpu, pretence)
        except ForwardError as error:
            for other_source, other_workload, notes in other_readings(source, workload):
                with suppress(ForwardError, WorkloadError):
                    return _trace(other_source, other_workload, gpu, self._pretence(gpu)).assuming(*notes)
            if pretence and pretence.was_asked:
                with suppress(ModelError):
                    trace = _trace(self._built(workload, None), workload, gpu, None)
                    return replace(trace, warnings=(*trace.warnings, _off_gpu_warning(error)))
            raise
        except DryfitError:
            raise
        except Exception as error:
            raise preparation_failure(self._spec.name, error) from error

    def _pretence(self, gpu: Gpu) -> Pretence | None:
        """Return what the caller's own code is told while it runs, which follows on from its building."""
        return self._building and replace(self._building, gpu=gpu)

    def _load(self, workload: Workload, gpu: Gpu) -> Source:
        is_for_other_gpu = self._building and self._building.was_asked_which and self._building.gpu != gpu
        if self._source is None or is_for_other_gpu:
            self._building = Pretence(gpu) if self._spec.kind in ("factory", "module") else None
            self._repeats.clear()
            try:
                self._source = self._built(workload, self._building)
            except ModelError as error:
                if not (self._building and self._building.was_asked):
                    raise
                self._source, self._building = self._built(workload, None), Pretence(gpu)
                self._source.assumptions.append(_off_gpu_warning(error))
        return self._source

    def _built(self, workload: Workload, pretence: Pretence | None) -> Source:
        known_modules = set(sys.modules)
        try:
            with pretending(pretence):
                return load_source(self._spec, workload.image)
        finally:
            if pretence and pretence.was_asked:
                forget_users_modules(known_modules)


def _off_gpu_warning(error: ModelError) -> str:
    cause = summarize(error.__cause__ or error)
    return (
        f"The model asks whether it has CUDA, and its CUDA path cannot run here ({cause}). "
        "Its path for other devices was traced, and may differ in memory and time"
    )


def _trace(source: Source, workload: Workload, gpu: Gpu, pretence: Pretence | None) -> Trace:
    """Record one step of the built-in driver on a stand-in of the model."""
    model = source.model
    dtype, new_dtype = weight_dtypes(model, workload.precision)
    twins = MetaTwins(Cast.of(source, new_dtype), workload.channels_last)
    is_supervised = workload.objective == "sft"
    example = source.example(workload) if is_supervised else objective_example(source, workload)
    _check_length_is_used(workload, example)
    _check_token_count(example)
    unused = list(unused_input_options(workload, example))
    precision = workload.precision or uniform_precision(dtype_name(dtype))
    workload = workload.model_copy(update={"batch": workload.micro_batch, "precision": precision} | example.resolved)

    with standing_in(model, twins):
        unpack_layers(model, dtype)
        assumptions = [*source.assumptions, *adapt(model, workload, new_dtype, torch.device("meta"))]
        assumptions += cast_as_trainer_does(trained_part(model), workload, dtype)
        facts: dict[str, Any] = dict(source.facts)
        if gathers_in_16_bits(workload):
            if not workload.dtypes.autocasts:
                facts[WIDE_SHARDS_FACT] = kinds_in_fp32(trained_part(model))
            cast_as_gathered(trained_part(model), getattr(torch, workload.compute_dtype))
            facts[GATHERED_DTYPE_FACT] = workload.compute_dtype
        if answer_in_input_dtype(trained_part(model), workload):
            facts[WIDE_OUTPUTS_FACT] = True
        example.replace_tensors(twins)
        is_fused, is_compiled = workload.attention != "eager", source.is_compiled or workload.compile
        fused = FusedLayers(workload)
        session = RecordingSession(
            gpu,
            fused_attention=is_fused,
            is_compiled=is_compiled,
            has_transformer_engine=PassHabits.of(workload).layers == "megatron",
            pretence=pretence,
        )
        with fused.standing_in(trained_part(model)), session:
            session.track(model)
            session.mark_inputs(example.tensors())
            try:
                (steps.run_step if is_supervised else run_objective)(source, example, workload, session.log)
            except DryfitError:
                raise
            except Exception as error:
                raise run_failure(workload.model, example, session.last_module_name(), error) from error
        if dtype == torch.float64:
            example.warnings.append(_FLOAT64_WARNING)
        unused += unused_model_options(workload, model, example, session.called_sdpa)
        unused += ["fused_kernels"] if fused.found_nothing else []
        assumptions += fused.assumptions()
        trace = session.finish(workload, assumptions + example.assumptions, source.warnings + example.warnings)
    if unused:
        facts["unused_options"] = unused
    return replace(trace, facts={**trace.facts, **facts})


def _check_token_count(example: Example) -> None:
    """Refuse a micro-batch whose token ids and masks would take too long to compute when the model reads them."""
    tokens = max((tensor.numel() for tensor in example.inputs() if tensor.dtype == torch.int64), default=0)
    if tokens > MAX_TOKENS:
        raise WorkloadError(f"A micro-batch of {tokens:,} tokens is over the limit of {MAX_TOKENS:,}. Lower --batch.")


def _check_length_is_used(workload: Workload, example: Example) -> None:
    """With inputs of a fixed shape, --seq can only say which axis counts the tokens."""
    shapes = [tensor.shape for tensor in example.inputs()]
    if workload.seq and not any(workload.seq in shape[1:] for shape in shapes):
        raise WorkloadError(
            f"The inputs have fixed shapes, and no axis of {workload.seq} tokens. Change them instead of --seq."
        )
