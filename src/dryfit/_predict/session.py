"""A model and its workload, as the public functions receive them, and the traces made of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from dryfit._base.errors import WorkloadError
from dryfit._hardware.gpus import DEFAULT_GPU, Gpu, find_gpu
from dryfit._hardware.hardware_file import known_gpus
from dryfit._ir.trace import Trace
from dryfit._models.find_model import find_model
from dryfit._predict.traces import Traces, holds_for
from dryfit._transform.cache_schemes import with_cache_precision
from dryfit._workload.mesh import check_pipeline_options, gathers_in_16_bits, mesh_of, resolved
from dryfit._workload.workload import CAPTURE_FIELDS, Mode, Workload, flag, parse_options

Loss = Callable[[Any], Any]


class ModelSession:
    """`workload` is as asked; a trace's own is resolved. `pinned` names the options that the caller gave."""

    def __init__(
        self,
        model: object,
        args: Any,
        kwargs: dict[str, Any] | None,
        loss: Loss | None,
        options: Mapping[str, Any],
        default_mode: Mode = "train",
        other_gpus: Sequence[str] = (),
    ) -> None:
        if not (loss is None or callable(loss)) or not isinstance(kwargs, Mapping | None):
            raise WorkloadError("loss= takes a function of the model's output, and kwargs= a dict. Pass them so.")
        given = with_cache_precision({name: value for name, value in options.items() if value is not None})
        uses_cache = not given.pop("no_cache", False)
        asked = parse_options(Workload, {"model": "", "mode": default_mode} | given)
        if asked.microbatches and asked.microbatches != given.get("accumulate", asked.microbatches):
            raise WorkloadError("In a pipeline, the --microbatches are what accumulates. Drop --accumulate.")
        self.pinned = frozenset(given) | ({"accumulate"} if asked.microbatches else set())
        self.gpus = known_gpus(asked.hardware, (asked.gpu, *other_gpus))
        if asked.gpu is not None:  # before any download
            asked = asked.replace(gpu=find_gpu(asked.gpu, self.gpus).id)
        self.spec = replace(find_model(model), args=args, kwargs=kwargs, loss=loss)
        if self.spec.kind == "parts":
            raise WorkloadError(f"{self.spec.name} is an info.json, which only `dryfit split` takes. Pass the model.")
        self.saved: Trace | None = self.spec.content if self.spec.kind == "trace" else None
        self._traces = Traces(self.spec, uses_cache=uses_cache)
        self.cache = self._traces.cache
        if self.saved is None:
            self.workload = asked.replace(model=self.spec.name)
        else:
            if any(value is not None for value in (args, kwargs, loss)):
                raise WorkloadError("A saved trace has its inputs and its loss. Drop args, kwargs and loss.")
            self.workload = _overridden(self.saved.workload, {name: getattr(asked, name) for name in given})
            if "hardware" not in given:
                self.gpus = known_gpus(self.workload.hardware, (self.workload.gpu, *other_gpus))
            self.pinned |= {*CAPTURE_FIELDS, *("gpus", "parallel") * gathers_in_16_bits(self.saved.workload)}
        self.workload.check_mode()
        check_pipeline_options(self.workload)
        mesh_of(self.workload)
        if self.workload.gpu is not None:  # before the model is built
            self.gpu(self.workload).check_supports(self.workload)

    def gpu(self, workload: Workload) -> Gpu:
        """The workload's card, or the one whose kernels are traced when it names none."""
        return find_gpu(workload.gpu or DEFAULT_GPU, self.gpus)

    def trace(self, workload: Workload, *, shallow: bool = False) -> Trace:
        """The captured run, carrying the whole of `workload` with what the model decides filled in."""
        gpu, workload = self.gpu(workload), resolved(workload)
        if self.saved is None:
            trace = self._traces.get(_as_captured(workload).replace(model=self.spec.name), gpu, shallow=shallow)
        else:
            trace = _checked_saved_trace(self.saved, workload, gpu)
        decided = {name: getattr(trace.workload, name) for name in CAPTURE_FIELDS}
        decided["precision"] = workload.precision or decided["precision"]
        workload = workload.replace(**decided)
        if workload.gpu is not None:
            gpu.check_supports(workload)
        return replace(trace, workload=workload, warnings=trace.warnings + (gpu.caveat,) * bool(gpu.caveat))

    def reference_trace(self, *, shallow: bool = False) -> Trace:
        """The workload as asked, for a search to vary. What the search chooses is not taken from a saved trace."""
        chosen = {"gpus", "parallel", "accumulate"} - self.pinned
        workload = self.workload.replace(**{name: Workload.model_fields[name].default for name in chosen})
        trace = self.trace(workload.replace(gpu=None), shallow=shallow)
        kept = workload.model_dump(include={"gpu", "parallel", "microbatches", "schedule", "chunks", "at"})
        return replace(trace, workload=trace.workload.replace(**kept))


def _overridden(saved: Workload, given: dict[str, Any]) -> Workload:
    """A saved trace's workload under new flags. How it was spread gives way to whatever they say of that."""
    if "gpus" in given and "parallel" not in given and "=" in str(saved.parallel):
        given = given | {"parallel": None}  # its degrees were for another count
    if "gpus" not in given and "=" in str(given.get("parallel")):
        given = given | {"gpus": 1}  # the degrees say how many
    if given.keys() & {"gpus", "parallel", "schedule"}:
        saved = saved.replace(at=(), chunks=None)
    if "pipeline" not in str(given.get("parallel", saved.parallel)):
        saved = saved.replace(microbatches=None, schedule=None)
    return saved.replace(**given)


def _as_captured(workload: Workload) -> Workload:
    """The simplest workload that runs the same ops."""
    if gathers_in_16_bits(workload):
        return workload.replace(precision=str(workload.precision).removeprefix("amp-"))
    return workload.replace(precision="fp32") if workload.precision == "tf32" else workload


def _checked_saved_trace(trace: Trace, workload: Workload, gpu: Gpu) -> Trace:
    again = "Pass the model itself, or trace it again with that flag."
    for name in CAPTURE_FIELDS:
        saved, asked = getattr(trace.workload, name), getattr(workload, name)
        if asked != saved:
            made = f"with {flag(name)} {saved}" if saved and saved is not True else f"with{'' if saved else 'out'} it"
            raise WorkloadError(f"{flag(name)} would change the trace, which was made {made}. {again}")
    if gathers_in_16_bits(workload) != gathers_in_16_bits(trace.workload):
        raise WorkloadError(
            f"Under FSDP, {workload.precision} runs other ops, so --parallel changes the trace. {again}"
        )
    if workload.gpu is None or holds_for(trace.kernel_choice, gpu):
        return trace
    if gpu.kernel_family not in trace.kernel_choice.alike_on:
        raise WorkloadError(f"--gpu {gpu.id} would run other kernels than this trace holds. {again}")
    warning = f"The trace was made for another card; the {gpu.name} may pick other fused kernels, of like cost"
    return replace(trace, warnings=(*trace.warnings, warning))
