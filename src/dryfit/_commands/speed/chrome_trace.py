"""Writes a predicted step in the Chrome trace format, which Perfetto opens."""

import json
from collections.abc import Iterable

from dryfit._estimate.timing.schedule import Span
from dryfit._ir.kinds import kind_of
from dryfit._ir.trace import Trace
from dryfit._pipeline.timetable import Slot

_LANES = ("phase", "compute", "communication", "transfer")


def _event(lane: int, name: str, start: float, seconds: float, **details: object) -> dict[str, object]:
    return {"ph": "X", "pid": 0, "tid": lane, "ts": start * 1e6, "dur": seconds * 1e6, "name": name, **details}


def _file(trace: Trace, lanes: Iterable[str], events: list[dict[str, object]]) -> str:
    names = [("process_name", 0, f"{trace.workload.model} on {trace.workload.gpu}, predicted")]
    names += [("thread_name", number, lane) for number, lane in enumerate(lanes)]
    header = [{"ph": "M", "pid": 0, "tid": lane, "name": kind, "args": {"name": name}} for kind, lane, name in names]
    return json.dumps({"traceEvents": [*header, *events], "displayTimeUnit": "ms"})


def chrome_timetable(trace: Trace, slots: list[Slot]) -> str:
    events = [_event(s.stage, f"{s.phase} {s.microbatch}", s.start_seconds, s.seconds, cat=s.phase) for s in slots]
    return _file(trace, (f"stage {stage}" for stage in range(slots[-1].stage + 1)), events)


def chrome_trace(trace: Trace, spans: Iterable[Span]) -> str:
    events = []
    phases: list[tuple[str, float, float]] = []
    for op, lane, start, seconds in spans:
        details = {"module": trace.module_name(op), "inputs": [spec.shape for spec in op.kernel.inputs]}
        events.append(_event(_LANES.index(lane), op.kernel.name, start, seconds, cat=kind_of(op.kernel), args=details))
        if lane == "compute":
            began = phases.pop()[1] if phases and phases[-1][0] == op.phase else start
            phases.append((op.phase, began, start + seconds))
    lanes = _LANES if trace.workload.offload else _LANES[:-1]
    return _file(trace, lanes, events + [_event(0, phase, start, end - start) for phase, start, end in phases])
