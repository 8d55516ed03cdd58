"""The function behind `dryfit memory`."""

from typing import Annotated, Any, Unpack

from pydantic import Field

from dryfit._base.collector import collector_paused
from dryfit._base.errors import WorkloadError
from dryfit._base.files import write_atomically
from dryfit._commands.memory import view  # noqa: F401  (importing registers the layout)
from dryfit._commands.memory.breakdown import memory_of
from dryfit._commands.memory.largest import largest_size
from dryfit._commands.memory.recording_result import Recording, module_samples
from dryfit._commands.memory.result import Memory
from dryfit._console.command import command
from dryfit._console.shared_options import OUTPUT, DeviceName, Output
from dryfit._predict.generation_note import generation_notes, serve_command
from dryfit._predict.predict import predict
from dryfit._predict.session import Loss, ModelSession
from dryfit._report.output import Destination, check_destinations, write_output
from dryfit._report.progress import progress
from dryfit._runtime.real_run import REAL_RUN, unquantized_run_warnings
from dryfit._tables.memory_log import memory_log_text
from dryfit._workload.consumer import PREDICTED_OPTIONS, Consumer
from dryfit._workload.habits.allocator import AllocatorHabits
from dryfit._workload.keywords import WorkloadOptions
from dryfit._workload.option import Option
from dryfit._workload.workload import MAX_BATCH, MAX_SEQ

_MEMORY = Consumer("memory", honours=PREDICTED_OPTIONS)
_TIGHT_SHARE = 0.15


@command(_MEMORY)
def memory(
    model: object,
    *,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    loss: Loss | None = None,
    steps: Annotated[
        int | None, Field(ge=1, le=100), Option("Steps in the timeline.", default="2 for training, else 1")
    ] = None,
    expandable_segments: Annotated[bool, Option("As with PYTORCH_ALLOC_CONF=expandable_segments:True.")] = False,
    find_max_batch: Annotated[bool, Option("Find the largest batch that fits.")] = False,
    find_max_seq: Annotated[bool, Option("Find the longest length that fits.")] = False,
    remedies: Annotated[bool, Option("If it does not fit, estimate what would help.", default="on")] = True,
    require_fit: Annotated[bool, Option("Fail if it does not fit, with exit status 1.")] = False,
    measure: Annotated[bool, Option("Also run the steps here, and record them.")] = False,
    device: DeviceName = None,
    mib_csv: Annotated[
        Destination, Option("Write allocated MiB after each leaf module.", metavar="FILE", group=OUTPUT)
    ] = None,
    output: Output = None,
    **workload: Unpack[WorkloadOptions],
) -> Memory:
    """Predicts the fullest GPU's memory over a step, and whether that fits.

    Not fitting is an answer, with remedies unless `remedies=False`. With `require_fit=True` it raises DoesNotFit.
    `measure=True` also runs the steps on `device`, and puts what they took in `measured`.
    """
    check_destinations(output, mib_csv, inputs=[model, workload.get("data"), workload.get("hardware")])
    session = ModelSession(model, args, kwargs, loss, workload, _MEMORY)
    check_destinations(output, mib_csv, inputs=session.files)
    expandable_segments = expandable_segments or AllocatorHabits.of(session.workload).expandable_segments
    if session.workload.gpu is None and (find_max_batch or find_max_seq or require_fit):
        raise WorkloadError("What fits depends on the card. Add --gpu; `dryfit hardware` lists them.")
    if device is not None and not measure:
        raise WorkloadError("--device says where to measure. Add --measure, or name the card to predict with --gpu.")
    if measure:
        if session.workload.trainer != "plain":
            raise WorkloadError(
                f"--measure runs dryfit's own loop, and this workload is run by {session.workload.trainer}. "
                "Drop --measure, or give the model with flags in place of the trainer."
            )
        REAL_RUN.check(session.workload)
        session.warnings += unquantized_run_warnings(session.spec)
    gpu = session.gpu(session.workload)
    trace = session.trace(session.workload)
    prediction = predict(trace, gpu)
    result = session.with_lengths(memory_of(prediction.fullest_program, gpu, steps, expandable=expandable_segments))
    result = _with_fragmentation_warning(result)
    notes = generation_notes(trace.workload, serve_command(session, trace, trace.workload))
    result = result.model_copy(update={"assumptions": [*result.assumptions, *notes]})

    found: dict[str, Any] = {"host_bytes": prediction.host_bytes} if trace.workload.offload else {}
    if find_max_batch:
        found["max_batch"] = largest_size(session, trace.workload, "batch", MAX_BATCH, steps, expandable_segments)
        if found["max_batch"]:  # such as of an input that could not be resized
            at_largest = session.trace(trace.workload.replace(batch=found["max_batch"])).warnings
            result = result.model_copy(update={"warnings": list(dict.fromkeys([*result.warnings, *at_largest]))})
    if find_max_seq:
        if trace.workload.seq is None:
            raise WorkloadError(f"{trace.workload.model} takes no tokens. Use --find-max-batch.")
        limit = trace.facts.get("context_length", MAX_SEQ) - (trace.workload.new_tokens or 0)
        found["max_seq"] = largest_size(session, trace.workload, "seq", limit, steps, expandable_segments)
        if found["max_seq"] == limit:
            found["assumptions"] = [
                *result.assumptions,
                "The longest length is set by the model's context, not by memory",
            ]
    if result.fits is False and remedies:
        from dryfit._commands.memory.remedies import remedies_for  # the writers of configs would slow every start

        with collector_paused(), progress("Trying what would make it fit"):
            found["remedies"] = remedies_for(result, session, steps)
    basis = result.basis | {name: "predicted" for name in found if name != "assumptions"}
    if measure:
        found["measured"] = measured = _measured(session, result, device)
        found["warnings"], basis["measured"] = [*result.warnings, *measured.warnings], "measured"
    result = session.with_warnings(result.model_copy(update=found | {"basis": basis}))

    write_output(output, result)
    if mib_csv is not None:
        write_atomically(mib_csv, memory_log_text(module_samples(result.timeline)))
    if require_fit and not result.fits:
        raise DoesNotFit(result)
    return result


def _with_fragmentation_warning(result: Memory) -> Memory:
    """The allocator is replayed on the longest batch alone, while a real run also leaves it blocks of other sizes."""
    is_tight = result.fits and (result.headroom_bytes or 0) < _TIGHT_SHARE * (result.capacity_bytes or 0)
    if result.lengths is None or result.workload.packing or result.expandable_segments or not is_tight:
        return result
    warning = (
        "It fits narrowly, and batches of changing length fragment memory more than is counted here. "
        "Set PYTORCH_ALLOC_CONF=expandable_segments:True"
    )
    return result.model_copy(update={"warnings": [warning, *result.warnings]})


def _measured(session: ModelSession, predicted: Memory, device_name: str | None) -> Recording:
    """Run the workload on this machine and record its memory. Refuse a run that cannot be measured here."""
    import psutil

    from dryfit._commands.memory.recorder import measure_memory
    from dryfit._runtime.devices import find_device

    workload, device = predicted.workload, find_device(device_name)
    if session.saved is not None or workload.gpus > 1 or workload.compile:
        raise WorkloadError(
            "--measure runs the model itself, eagerly and on one device. Drop it, or what prevents that."
        )
    if device.type == "cpu" and predicted.peak_allocated_bytes > psutil.virtual_memory().available:
        needed = f"{predicted.peak_allocated_bytes / 2**30:.3g} GiB"
        raise WorkloadError(f"The run needs {needed}, more than this machine has free. Measure a smaller one.")
    return measure_memory(session.spec, workload, device, predicted.steps)


class DoesNotFit(Exception):
    """Raised only for `require_fit=True`. It carries the whole result."""

    def __init__(self, result: Memory) -> None:
        super().__init__(f"{result.workload.model} does not fit on {result.workload.gpu}")
        self.result = result

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.result,), vars(self)
