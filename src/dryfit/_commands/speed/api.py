"""The function behind `dryfit speed`."""

import math
from typing import Annotated, Any, Unpack

from dryfit._base.errors import WorkloadError
from dryfit._base.files import write_atomically
from dryfit._commands.speed import view  # noqa: F401  (importing registers the layout)
from dryfit._commands.speed.chrome_trace import chrome_timetable, chrome_trace
from dryfit._console.command import command
from dryfit._console.shared_options import OUTPUT, Output
from dryfit._estimate.timing.schedule import Span
from dryfit._pipeline.timetable import slots_of
from dryfit._predict.generation_note import generation_notes, serve_command
from dryfit._predict.predict import predict
from dryfit._predict.predictor import Predictor
from dryfit._predict.session import Loss, ModelSession
from dryfit._predict.uneven import is_uneven, with_packing_saving
from dryfit._report.output import Destination, check_destinations, write_output
from dryfit._results.base import basis_of
from dryfit._results.speed import Speed
from dryfit._workload.consumer import PREDICTED_OPTIONS, Consumer
from dryfit._workload.keywords import WorkloadOptions
from dryfit._workload.option import Option

_SPEED = Consumer("speed", honours=PREDICTED_OPTIONS)
_RETRIES = (
    "Memory is so full that the allocator must return its cache and retry. That is not timed, and measured steps "
    "this full took up to a third longer"
)


@command(_SPEED)
def speed(
    model: object,
    *,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    loss: Loss | None = None,
    perfetto: Annotated[Destination, Option("Write the step as a Chrome trace.", metavar="FILE", group=OUTPUT)] = None,
    output: Output = None,
    **workload: Unpack[WorkloadOptions],
) -> Speed:
    """Predict the time of one step on `gpu`, with a range, even if the step does not fit."""
    check_destinations(output, perfetto, inputs=[model, workload.get("data"), workload.get("hardware")])
    session = ModelSession(model, args, kwargs, loss, workload, _SPEED)
    check_destinations(output, perfetto, inputs=session.files)
    if session.workload.gpu is None:
        raise WorkloadError("Speed depends on the GPU. Add --gpu, or compare them all with `dryfit rank`.")
    gpu, trace = session.gpu(session.workload), session.trace(session.workload)
    prediction = predict(trace, gpu)
    spans: list[Span] = []
    result = prediction.speed(None if perfetto is None else spans.append)
    if is_uneven(session.workload):
        speed_of, asked = Predictor(session).speed, session.with_lengths(result).workload
        result = with_packing_saving(session.with_lengths(speed_of(asked)), asked, speed_of)
    footprint = prediction.footprint()
    fits = footprint.fits
    warnings = result.warnings if fits else ["It does not fit; `dryfit memory` says what would help", *result.warnings]
    warnings = [*warnings, _RETRIES] if footprint.needs_retries else warnings
    found = {"fits": fits} | ({"host_bytes": prediction.host_bytes} if trace.workload.offload else {})
    basis = result.basis | basis_of(predicted=found)
    notes = {
        "assumptions": [*result.assumptions, *generation_notes(trace.workload)],
        "serve_command": serve_command(session, trace, trace.workload),
    }
    result = result.model_copy(update={**found, **notes, "warnings": warnings, "basis": basis})
    result = session.with_warnings(result)
    write_output(output, result)
    if perfetto is not None and prediction.pipeline:
        slots = slots_of(
            prediction.pipeline.chain.schedule,
            prediction.pipeline.action_end_seconds,
            prediction.pipeline.seconds,
            limit=math.inf,
        )
        write_atomically(perfetto, chrome_timetable(trace, slots))
    elif perfetto is not None:
        write_atomically(perfetto, chrome_trace(trace, spans))
    return result
