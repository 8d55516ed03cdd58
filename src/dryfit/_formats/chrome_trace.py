"""A predicted step in the Chrome trace format, which Perfetto opens."""

import json
from collections.abc import Iterable

from dryfit._estimate.kinds import kind_of
from dryfit._estimate.timing.schedule import Span
from dryfit._record.trace import Trace

_LANES = ("phase", "compute", "communication")


def chrome_trace(trace: Trace, spans: Iterable[Span]) -> str:
    title = f"{trace.workload.model} on {trace.workload.gpu}, predicted"
    events = [{"ph": "M", "pid": 0, "tid": 0, "name": "process_name", "args": {"name": title}}]
    events += [
        {"ph": "M", "pid": 0, "tid": number, "name": "thread_name", "args": {"name": lane}}
        for number, lane in enumerate(_LANES)
    ]
    phases: list[tuple[str, float, float]] = []

    def add(lane: str, name: str, start: float, seconds: float, **details: object) -> None:
        place = {"ph": "X", "pid": 0, "tid": _LANES.index(lane), "ts": start * 1e6, "dur": seconds * 1e6}
        events.append(place | {"name": name, **details})

    for op, lane, start, seconds in spans:
        details = {"module": trace.module_name(op), "inputs": [spec.shape for spec in op.kernel.inputs]}
        add(lane, op.kernel.name, start, seconds, cat=kind_of(op.kernel), args=details)
        if lane == "compute":
            began = phases.pop()[1] if phases and phases[-1][0] == op.phase else start
            phases.append((op.phase, began, start + seconds))
    for phase, start, end in phases:
        add("phase", phase, start, end - start)
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
