"""The function behind `dryfit trace`."""

from dataclasses import replace
from typing import Any, Unpack

from dryfit._console.command import command
from dryfit._ir.trace import Trace
from dryfit._ir.trace_file import save_trace
from dryfit._predict.session import Loss, ModelSession
from dryfit._report.output import Destination, check_destinations
from dryfit._workload.consumer import PREDICTED_OPTIONS, Consumer
from dryfit._workload.keywords import WorkloadOptions

_TRACE = Consumer("trace", honours=PREDICTED_OPTIONS)


@command(_TRACE)
def trace(
    model: object,
    *,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    loss: Loss | None = None,
    output: Destination = None,
    **workload: Unpack[WorkloadOptions],
) -> Trace:
    """Record one step of the model. The other functions take the trace, or its file, in place of the model."""
    check_destinations(None, output, inputs=[model, workload.get("hardware")])
    session = ModelSession(model, args, kwargs, loss, workload, _TRACE)
    check_destinations(None, output, inputs=session.files)
    recorded = session.trace(session.workload)
    if output is not None:
        save_trace(recorded, output)
    return replace(recorded, warnings=(*session.warnings, *recorded.warnings))
