"""memory."""

from typing import Any, Unpack

from pydantic import BaseModel, Field

from dryfit._api.subject import Loss, Subject
from dryfit._estimate.memory import Footprint, memory_of
from dryfit._formats.memory_log import memory_log_text
from dryfit._record.errors import WorkloadError
from dryfit._record.files import write_atomically
from dryfit._record.memory_result import Memory
from dryfit._record.recording_result import Recording, module_samples
from dryfit._record.workload import MAX_BATCH, MAX_SEQ, Workload, WorkloadOptions, parse_options
from dryfit._report.output import Destination, check_destinations, write_output
from dryfit._search.largest import largest_fitting
from dryfit._search.remedies import remedies_for
from dryfit._search.stepping import Step


class _Options(BaseModel):
    steps: int | None = Field(default=None, ge=1, le=100)


def memory(
    model: object,
    *,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    loss: Loss | None = None,
    steps: int | None = None,
    expandable_segments: bool = False,
    find_max_batch: bool = False,
    find_max_seq: bool = False,
    remedies: bool = True,
    require_fit: bool = False,
    measure: bool = False,
    device: str | None = None,
    mib_csv: Destination = None,
    output: Destination = None,
    **workload: Unpack[WorkloadOptions],
) -> Memory:
    """Predicts the fullest GPU's memory over a step, and whether that fits.

    Not fitting is an answer, with remedies unless `remedies=False`. With `require_fit=True` it raises DoesNotFit.
    `measure=True` also runs the steps on `device`, and puts what they took in `measured`.
    """
    steps = parse_options(_Options, {"steps": steps}).steps
    check_destinations(output, mib_csv, inputs=[model, workload.get("hardware")])
    subject = Subject(model, args, kwargs, loss, workload)
    if subject.workload.gpu is None and (find_max_batch or find_max_seq or require_fit):
        raise WorkloadError("What fits depends on the card. Add --gpu; `dryfit hardware` lists them.")
    if device is not None and not measure:
        raise WorkloadError("--device says where to measure. Add --measure, or name the card to predict with --gpu.")
    gpu = subject.gpu(subject.workload)
    trace = subject.trace(subject.workload)
    result = memory_of(Step(trace, gpu).fullest_program, gpu, steps, expandable=expandable_segments)

    def estimate(changed: Workload, expandable: bool = expandable_segments) -> Footprint:
        return Step(subject.trace(changed), gpu).footprint(steps, expandable=expandable)

    found: dict[str, Any] = {}
    if find_max_batch:
        found["max_batch"] = largest_fitting(lambda batch: estimate(trace.workload.replace(batch=batch)), MAX_BATCH)
    if find_max_seq:
        if trace.workload.seq is None:
            raise WorkloadError(f"{trace.workload.model} takes no tokens. Use --find-max-batch.")
        limit = trace.facts.get("context_length", MAX_SEQ) - (trace.workload.new_tokens or 0)
        found["max_seq"] = largest_fitting(lambda seq: estimate(trace.workload.replace(seq=seq)), limit)
        if found["max_seq"] == limit:
            found["assumptions"] = [
                *result.assumptions,
                "The longest length is set by the model's context, not by memory",
            ]
    if result.fits is False and remedies:
        found["remedies"] = remedies_for(result, gpu, estimate)
    basis = result.basis | {name: "predicted" for name in found if name != "assumptions"}
    if measure:
        found["measured"] = measured = _measured(subject, result, device)
        found["warnings"], basis["measured"] = [*result.warnings, *measured.warnings], "measured"
    result = result.model_copy(update=found | {"basis": basis})

    write_output(output, result)
    if mib_csv is not None:
        write_atomically(mib_csv, memory_log_text(module_samples(result.timeline)))
    if require_fit and not result.fits:
        raise DoesNotFit(result)
    return result


def _measured(subject: Subject, predicted: Memory, device_name: str | None) -> Recording:
    import psutil

    from dryfit._runtime.devices import find_device
    from dryfit._runtime.passes import check_runnable
    from dryfit._runtime.recorder import measure_memory

    workload, device = predicted.workload, find_device(device_name)
    check_runnable(workload)
    if subject.saved is not None or workload.gpus > 1 or workload.compile:
        raise WorkloadError(
            "--measure runs the model itself, eagerly and on one device. Drop it, or what prevents that."
        )
    if device.type == "cpu" and predicted.peak_allocated_bytes > psutil.virtual_memory().available:
        needed = f"{predicted.peak_allocated_bytes / 2**30:.3g} GiB"
        raise WorkloadError(f"The run needs {needed}, more than this machine has free. Measure a smaller one.")
    return measure_memory(subject.spec, workload, device, predicted.steps)


class DoesNotFit(Exception):
    """Raised only for `require_fit=True`. It carries the whole result."""

    def __init__(self, result: Memory) -> None:
        super().__init__(f"{result.workload.model} does not fit on {result.workload.gpu}")
        self.result = result
