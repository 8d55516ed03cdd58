"""The figures by which a result can be compared with another. In each, less is better."""

from typing import Any, NamedTuple

from dryfit._estimate.timings import Quartiles
from dryfit._record.bench_result import Bench, Run
from dryfit._record.memory_result import Memory
from dryfit._record.plan_result import Plan
from dryfit._record.profile_result import Profile
from dryfit._record.rank_result import Ranking
from dryfit._record.recording_result import Recording
from dryfit._record.results import Record
from dryfit._record.speed_result import Speed
from dryfit._record.split_result import Split


class Figure(NamedTuple):
    """`low` and `high` are factors on the value, which is None for a run that was out of memory."""

    unit: Any
    value: float | None
    low: float = 1.0
    high: float = 1.0
    is_measured: bool = False


def figure_of_run(run: Run) -> Figure:
    if not run.seconds:
        return Figure("seconds", None)
    low, median, high = Quartiles.of(run.seconds)
    return Figure("seconds", median / run.samples, low / median, high / median, True)


def figures_of(result: Record) -> dict[str, Figure]:
    match result:
        case Bench():
            rows = (run for run in result.runs if run.seconds or run.status == "out of memory")
            return {f"{run.phase} ({run.set_up}), a sample": figure_of_run(run) for run in rows}
        case Speed():
            return {"time for a sample": time_for_a_sample(result)}
        case Split():
            heaviest = {"slowest stage": Figure("seconds", max(stage.seconds for stage in result.stages))}
            heaviest["fullest stage"] = Figure("bytes", max(stage.peak_bytes for stage in result.stages))
            return {"time for a sample": time_for_a_sample(result)} | heaviest
        case Memory() | Recording():
            peaks = {"peak allocated": result.peak_allocated_bytes, "peak reserved": result.peak_reserved_bytes}
            return {
                name: Figure("bytes", peak, is_measured=isinstance(result, Recording)) for name, peak in peaks.items()
            }
        case Profile():
            return {
                "parameters": Figure("count", result.params),
                "forward FLOPs": Figure("flops", result.forward_flops),
                "backward FLOPs": Figure("flops", result.backward_flops),
                "bytes moved": Figure("bytes", result.bytes_moved),
            }
        case Plan():
            return {f"a million samples on {p.gpu}": Figure("usd", p.usd_per_million_samples) for p in result.plans}
        case Ranking():
            rates = (
                (f"{model} on {s.name}, a sample", rate) for s in result.systems for model, rate in s.throughput.items()
            )
            return {name: Figure("seconds", 1 / rate if rate else None) for name, rate in rates}
    return {}


def time_for_a_sample(result: Speed | Split) -> Figure:
    seconds = result.step_seconds
    if not seconds:
        return Figure("seconds", 0.0)
    factors = ((bound or seconds) / seconds for bound in (result.step_seconds_low, result.step_seconds_high))
    return Figure("seconds", 1 / result.samples_per_second, *factors)  # type: ignore[arg-type]
