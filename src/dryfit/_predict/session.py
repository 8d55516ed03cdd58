"""A model and its workload, as the public functions receive them, and the traces made of it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from dryfit._base.errors import DryfitError, WorkloadError
from dryfit._hardware.gpus import DEFAULT_GPU, Gpu, find_gpu
from dryfit._hardware.hardware_file import known_gpus
from dryfit._ir.quantization_facts import with_lacking_formats
from dryfit._ir.trace import ADAPTER_FACT, Trace
from dryfit._lengths.batches import SAMPLE_OPTIONS, Batches
from dryfit._models.find_model import find_model
from dryfit._models.model_spec import ModelSpec
from dryfit._predict.saved_trace import checked_saved_trace, fixed_options, unused_options
from dryfit._predict.traces import Traces
from dryfit._predict.uneven import SampleLengths, is_uneven
from dryfit._results.base import Answer, Result
from dryfit._trainer_configs.config import TrainerConfig, with_full_rows
from dryfit._trainer_configs.requests import assumptions_in, layered, without_absent_liger
from dryfit._transform.cache_schemes import with_cache_precision
from dryfit._workload.consumer import PIPELINE_OPTIONS, PREDICTED_OPTIONS, Consumer, ignored_warning
from dryfit._workload.deepspeed import in_deepspeeds_precision, with_offloading_stage
from dryfit._workload.habits.passes import PassHabits
from dryfit._workload.mesh import dtypes_of, mesh_of, resolved
from dryfit._workload.objectives import check_objective
from dryfit._workload.precision import uniform_precision
from dryfit._workload.request import given_options
from dryfit._workload.workload import CAPTURE_FIELDS, Workload

Loss = Callable[[Any], Any]
AnswerT = TypeVar("AnswerT", bound=Answer)

_ANY_PREDICTION = Consumer("A prediction", honours=PREDICTED_OPTIONS)


class ModelSession:
    """Finds a command's model, checks its options, and traces it.

    `workload` is as asked, while a trace's own is resolved. `pinned` names the options that a search must keep.
    `warnings` tell of the options that were given and have no effect. `config` is what a trainer's files say, if there
    are any, `base` is the workload before the flags, and `given` holds those.
    """

    workload: Workload
    pinned: frozenset[str]

    def __init__(
        self,
        model: object,
        args: Any,
        kwargs: dict[str, Any] | None,
        loss: Loss | None,
        options: Mapping[str, Any],
        consumer: Consumer = _ANY_PREDICTION,
        other_gpus: Sequence[str] = (),
    ) -> None:
        if not (loss is None or callable(loss)) or not isinstance(kwargs, Mapping | None):
            raise WorkloadError("loss= takes a function of the model's output, and kwargs= a dict. Pass them so.")
        given = with_cache_precision(given_options({**options, "no_cache": None}))
        self.gpus = known_gpus(given.get("hardware"), (given.get("gpu"), *other_gpus))
        if "gpu" in given:  # before any download
            given["gpu"] = find_gpu(given["gpu"], self.gpus).id
        spec, self.config = _found(model, given)
        self.spec = replace(spec, args=args, kwargs=kwargs, loss=loss)
        if self.spec.kind == "parts":
            raise WorkloadError(f"{self.spec.name} is an info.json, which only `dryfit split` takes. Pass the model.")
        self.saved: Trace | None = self.spec.content if self.spec.kind == "trace" else None
        if self.saved is not None and any(value is not None for value in (args, kwargs, loss)):
            raise WorkloadError("A saved trace has its inputs and its loss. Drop args, kwargs and loss.")
        self._traces = Traces(self.spec, uses_cache=not options.get("no_cache"))
        self.cache = self._traces.cache
        self._lengths = SampleLengths(self.spec, uses_cache=not options.get("no_cache"))

        self._apply_options(consumer, given)
        self.given: Mapping[str, Any] = given
        if not consumer.chooses_gpus:
            self.workload = with_offloading_stage(self.workload)
        self._check_one_adapter(self.workload)
        if self.saved is not None:
            self.pinned |= fixed_options(self.saved.workload)
            if "hardware" not in given:
                self.gpus = known_gpus(self.workload.hardware, (self.workload.gpu, *other_gpus))
        named = {find_gpu(name, self.gpus).id for name in (self.workload.gpu, *other_gpus) if name}
        predicted_for = self.gpus if consumer.chooses_gpus and not named else named or [DEFAULT_GPU]
        self.assumptions[:0] = [note for name in sorted(predicted_for) for note in self.gpus[name].correction_notes]
        if self.workload.gpu is not None:  # before the model is built
            self.gpu(self.workload).check_supports(self.workload)

    def _apply_options(self, consumer: Consumer, given: Mapping[str, Any]) -> None:
        saved = self.saved.workload if self.saved else None
        layers = layered(consumer, self.spec.name, saved, self.config, given)
        if self.spec.kind == "config":
            layers = without_absent_liger(layers, self.spec.content.get("model_type"), given)
        self.base, self.workload, self.pinned, self.warnings = layers
        self.assumptions = assumptions_in(self.config, consumer, self.workload)
        if self.config and self.workload.data and "data" not in given:
            try:
                self.batches(self.workload)
            except DryfitError as error:  # nobody asked for the data, so the answer does without it
                self.config = with_full_rows(self.config)
                self._apply_options(consumer, given)
                self.warnings.append(f"The config's data could not be read: {str(error).removesuffix('.')}")

    @property
    def files(self) -> list[object]:
        """The data, the config files and what those name, which no output may replace."""
        own: list[object] = [self.spec.folder, self.workload.data, self.workload.tokenizer]
        return [*own, *self.config.paths] if self.config else own

    @property
    def is_adapter(self) -> bool:
        return self.spec.adapter is not None or (self.saved is not None and ADAPTER_FACT in self.saved.facts)

    def _check_one_adapter(self, workload: Workload) -> None:
        if workload.lora and self.spec.adapter:
            raise WorkloadError(
                f"{self.spec.name} is an adapter already, and its config says what is trained. "
                "Drop --lora, or pass its base model."
            )

    def with_warnings(self, result: AnswerT) -> AnswerT:
        """Return the result with this session's warnings first.

        They are kept off the traces, whose warnings are cached and saved, and would come back in other runs.
        """
        result = self.with_lengths(result)
        assumptions = [*self.assumptions, *result.assumptions]
        return result.model_copy(update={"warnings": [*self.warnings, *result.warnings], "assumptions": assumptions})

    def with_lengths(self, result: AnswerT, batch: int | None = None) -> AnswerT:
        """Return a result of the longest batch as one of the uneven samples that were asked about, if any were."""
        if not (is_uneven(self.workload) and isinstance(result, Result)) or result.lengths is not None:
            return result
        batches = self.batches(self.workload)
        update = {
            "workload": self._uneven_again(result.workload),
            "lengths": batches.summary(batch or result.workload.micro_batch),
            "assumptions": [*batches.distribution.assumptions, *result.assumptions],
            "warnings": [*batches.distribution.warnings, *result.warnings],
        }
        return result.model_copy(update=update)

    def batches(self, workload: Workload) -> Batches:
        """Return the batches of a workload with --data or --mean-seq. Without --seq, the model decides the cap."""
        if self.saved is not None:
            raise WorkloadError("A saved trace has one length. Pass the model itself with --data or --mean-seq.")
        cap_tokens = workload.seq or self.trace(workload.without(SAMPLE_OPTIONS), folded=True).workload.seq
        if cap_tokens is None:
            raise WorkloadError(f"{workload.model} takes no tokens, so --data and --mean-seq do not apply. Drop them.")
        return self._lengths.batches(workload, cap_tokens)

    def longest_batch(self, workload: Workload) -> Workload:
        """Return the workload on even rows, as long as those of its longest batch."""
        return self.batches(workload).even(workload) if is_uneven(workload) else workload

    def _uneven_again(self, traced: Workload) -> Workload:
        if not is_uneven(self.workload):
            return traced
        asked = self.workload.model_dump(include={*SAMPLE_OPTIONS, "habit"})
        return traced.replace(**asked, seq=self.batches(self.workload).cap_tokens)

    def flags(self, workload: Workload, always: Collection[str] = ()) -> list[str]:
        """Return the flags that give this workload with the same MODEL. Those in `always` appear in any case."""
        if self.config is None:
            return workload.flags(always)
        if self.workload.trainer != "plain" and mesh_of(workload).sharding != mesh_of(self.base).sharding:
            always = {*always, "precision"}  # the files' own depends on the sharding
        chose_files = self.given.keys() & {"config", "trainer"}
        # The files' degrees are fitted to --gpus, so they are spelled out with it.
        return workload.flags({*always, *chose_files, *(["parallel"] if workload.parallel else [])}, self.base)

    def gpu(self, workload: Workload) -> Gpu:
        """Return the workload's GPU, or the one whose kernels are traced when it names none."""
        return find_gpu(workload.gpu or DEFAULT_GPU, self.gpus)

    def trace(self, workload: Workload, *, folded: bool = False) -> Trace:
        """Return the captured run, carrying the whole of `workload` with what the model decides filled in."""
        gpu, workload = self.gpu(workload), resolved(self.longest_batch(workload))
        self._check_one_adapter(workload)
        check_objective(workload)
        if self.saved is None:
            workload = workload if workload.trainer == "plain" else in_deepspeeds_precision(workload)
            trace = self._traces.get(_as_captured(workload).replace(model=self.spec.name), gpu, folded=folded)
        else:
            trace = checked_saved_trace(self.saved, workload, gpu)
        decided = {name: getattr(trace.workload, name) for name in CAPTURE_FIELDS}
        decided["precision"] = workload.precision or decided["precision"]
        self._warn_of_unused(workload, trace)
        workload = workload.model_copy(update=decided)  # a model's own inputs are not held to the flags' limits
        workload = workload.without(unused_options(trace))
        if dtypes_of(workload).parameter != "float32":  # which the model may have decided
            workload = in_deepspeeds_precision(workload)
        if workload.gpu is not None:
            gpu.check_supports(workload)
        warnings = (*trace.warnings, gpu.caveat) if gpu.caveat else trace.warnings
        trace = replace(trace, workload=workload, warnings=warnings)
        return with_lacking_formats(trace, gpu.lacking_formats if workload.gpu else ())

    def reference_trace(self, *, folded: bool = False) -> Trace:
        """Return the trace that a search starts from. What the search chooses is not taken from a saved trace."""
        workload = self.workload.without({"gpus", "parallel", "accumulate"} - self.pinned)
        trace = self.trace(workload.replace(gpu=None), folded=folded)
        kept = workload.model_dump(include={"gpu", "parallel", *PIPELINE_OPTIONS})
        return replace(trace, workload=self._uneven_again(trace.workload).replace(**kept))

    def _warn_of_unused(self, workload: Workload, trace: Trace) -> None:
        for name in unused_options(trace):
            if name in workload.options_set():
                warning = ignored_warning(workload, [name], f"{workload.model} has nothing that it would change")
                if warning not in self.warnings:
                    self.warnings.append(warning)


def _found(model: object, given: Mapping[str, Any]) -> tuple[ModelSpec, TrainerConfig | None]:
    spec = find_model(model, given.get("revision"))
    if spec.kind != "trainer" and not given.get("config"):
        return spec, None
    from dryfit._trainer_configs.loading import with_config  # the readers would slow every start

    return with_config(spec, given)


def _as_captured(workload: Workload) -> Workload:
    """Return the simplest workload that runs the same ops."""
    # Master weights change a pass only by ruling out autocast and fp32 adapters.
    is_plainly_16_bit = not (workload.lora or PassHabits.of(workload).autocast)
    if workload.dtypes.allows_tf32 or (workload.dtypes.has_master_copy and is_plainly_16_bit):
        return workload.replace(precision=uniform_precision(workload.dtypes.compute))
    return workload
